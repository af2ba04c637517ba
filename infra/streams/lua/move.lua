-- Move an entry that no consumer group holds to another stream, once: into `dead`, or back out of it.
--
-- KEYS: its stream; the other.
-- ARGV: its id; then the names and values that it gets there.
if #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1]) == 0 then
  return 0
end
redis.call('XADD', KEYS[2], '*', unpack(ARGV, 2))
return redis.call('XDEL', KEYS[1], ARGV[1])
