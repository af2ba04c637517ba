-- Publishes a group whose other members will never be gathered, and deletes the members that were.
--
-- KEYS[1]  the stream of groups
-- KEYS[2]  its hash of gathered members
-- ARGV[1]  the group's id in the hash
-- ARGV[2]  the number of members that the caller has found
-- ARGV[3]  the group's size
-- then the alternating names and values of the entry to publish
--
-- Returns 1, or 0 if the group has changed or gone since the caller has read it.
if redis.call('HGET', KEYS[2], ARGV[1]) ~= ARGV[2] then
  return 0
end
redis.call('XADD', KEYS[1], '*', unpack(ARGV, 4))
for position = 0, ARGV[3] - 1 do
  redis.call('HDEL', KEYS[2], ARGV[1] .. ':' .. position)
end
return redis.call('HDEL', KEYS[2], ARGV[1])
