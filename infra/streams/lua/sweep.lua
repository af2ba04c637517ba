-- Deletes some of the keys that match a pattern. A Cluster's client would send a plain SCAN to every node.
--
-- KEYS[1]  any key in the same hash slot as those that match
-- ARGV[1]  the pattern
-- ARGV[2]  0, or what the previous call has returned
--
-- Returns 0 when all keys have been looked at.
local found = redis.call('SCAN', ARGV[2], 'MATCH', ARGV[1], 'COUNT', 1000)
for _, key in ipairs(found[2]) do
  redis.call('DEL', key)
end
return found[1]
