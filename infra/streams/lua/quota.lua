-- A server's limits, shared by all workers. Requests are spaced evenly, so that no window sees a burst.
--
-- KEYS: a hash with the times in ms from which `requests` and `tokens` allow the next request;
--   the requests in flight, with the time at which each is given up for dead.
-- ARGV: "start" or "end"; the request's id; the ms of the token limit that it uses (at its end: beyond its estimate);
--   for "start": the ms of the request limit that it uses; the most requests in flight, or 0; its time-out in ms;
--   for "end": the ms for which the server asked everyone to stay away.
-- Returns, for "start", 0 if the request may go, else the ms to wait.
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local requests = tonumber(redis.call('HGET', KEYS[1], 'requests')) or 0
local tokens = tonumber(redis.call('HGET', KEYS[1], 'tokens')) or 0

if ARGV[1] == 'end' then
  if redis.call('ZREM', KEYS[2], ARGV[2]) == 0 then
    return 0
  end
  requests, tokens = math.max(requests, now + ARGV[4]), tokens + ARGV[3]
else
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
  if redis.call('ZSCORE', KEYS[2], ARGV[2]) then
    return 0 -- the call is repeated
  end
  local wait = math.max(requests, tokens) - now
  if wait > 0 then
    return math.ceil(wait)
  end
  if ARGV[5] ~= '0' and redis.call('ZCARD', KEYS[2]) >= tonumber(ARGV[5]) then
    return 10
  end
  requests, tokens = now + ARGV[4], now + ARGV[3]
  redis.call('ZADD', KEYS[2], now + ARGV[6], ARGV[2])
end
redis.call('HSET', KEYS[1], 'requests', string.format('%.3f', requests), 'tokens', string.format('%.3f', tokens))
for _, key in ipairs(KEYS) do
  redis.call('EXPIRE', key, 86400)
end
return 0
