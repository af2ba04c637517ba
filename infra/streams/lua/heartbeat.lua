-- Stores a worker's report. It also checks one random report, and deletes that report if it has expired.
-- Times come from Redis's clock, because the workers' clocks may differ.
--
-- KEYS[1]  the hash of reports; each value is the Unix ms at which it expires, a space, and the report
-- KEYS[2]  the clock's scratch key
-- ARGV[1]  the worker's name
-- ARGV[2]  the report
-- ARGV[3]  the report's lifetime in ms
--include clock

local now = clock(KEYS[2])
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f', now + ARGV[3]) .. ' ' .. ARGV[2])
redis.call('PEXPIRE', KEYS[1], math.max(redis.call('PTTL', KEYS[1]), tonumber(ARGV[3])))
local other = redis.call('HRANDFIELD', KEYS[1], 1, 'WITHVALUES')
if tonumber(other[2]:match('^%d+') or 0) < now then
  redis.call('HDEL', KEYS[1], other[1])
end
return 1
