-- Move an entry from `dead` back to its stream, once.
--
-- KEYS: `dead`; the stream.
-- ARGV: the entry's id in `dead`; then its original names and values.
if #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1]) == 0 then
  return 0
end
redis.call('XADD', KEYS[2], '*', unpack(ARGV, 2))
return redis.call('XDEL', KEYS[1], ARGV[1])
