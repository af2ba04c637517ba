-- Keep a worker's report, and forget those of the dead. Redis's clock is used, since the workers' may differ.
--
-- KEYS: the hash of reports, each of which starts with the Unix ms at which it expires.
-- ARGV: worker; its report; for how many ms it holds.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f', now + ARGV[3]) .. ' ' .. ARGV[2])
redis.call('PEXPIRE', KEYS[1], math.max(redis.call('PTTL', KEYS[1]), tonumber(ARGV[3])))
local some = redis.call('HRANDFIELD', KEYS[1], 1, 'WITHVALUES')
if tonumber(some[2]:match('^%d+') or 0) < now then
  redis.call('HDEL', KEYS[1], some[1])
end
return 1
