-- Enforces a model server's rate limits for the workers of all runs together. Requests are spaced evenly, so there are
-- no bursts, and the runs that wait get equal parts.
--
-- A limit is expressed as time: at 600 requests a minute, each request costs 100 ms.
--
-- KEYS[1]  a hash whose fields `requests` and `tokens` are the Unix ms from which each limit allows the next request,
--          and whose field `served` is the least that any waiting run had used when the last request started
-- KEYS[2]  the requests in flight, each with the time at which it is presumed dead
-- KEYS[3]  a hash that has, for each run, the ms that it has used and the time until which it counts as waiting
-- KEYS[4]  the clock's scratch key
-- ARGV[1]  "start" or "end"
-- ARGV[2]  the run
-- ARGV[3]  the request's id
-- For "start":
--   ARGV[4]  the request's estimated cost against the token limit, in ms
--   ARGV[5]  its cost against the request limit, in ms
--   ARGV[6]  the most requests in flight, or 0 for no limit
--   ARGV[7]  its time-out in ms
-- For "end":
--   ARGV[4]  its real cost against the token limit less the estimate, in ms
--   ARGV[5]  the ms for which the server has asked all workers to wait
--   ARGV[6]  its real cost against the tightest limit less the cost that "start" has counted, in ms
--
-- "start" returns 0 if the request may be sent, and otherwise the ms to wait before asking again.
--include clock

local POLL = 10
local LONGEST_WAIT = 500 -- A request that ends may give tokens back, so a waiting caller asks again by then.
local GRACE = 100 -- How late a waiting caller may ask again without losing its turn.
local LEAD = 50 -- How far a run may get ahead of another. Strict turns would waste part of a large quota.
local CREDIT = 250 -- How much of its lag a run keeps when it stops waiting, as it does between two requests.
local CLOCK_STEP = 2 -- The clock counts whole ms, so a request that starts this late does not delay the next one.

local now, run, id = clock(KEYS[4]), ARGV[2], ARGV[3]
local state = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'served')
local requests, tokens, served = tonumber(state[1]) or 0, tonumber(state[2]) or 0, tonumber(state[3]) or 0

-- A run that has not been waiting gets little credit for that time.
local used, waits_until, least_used_by_others = served - CREDIT, 0, math.huge
local runs = redis.call('HGETALL', KEYS[3])
for i = 1, #runs, 2 do
  local its_used, its_until = runs[i + 1]:match('(%S+) (%S+)')
  its_used, its_until = tonumber(its_used), tonumber(its_until)
  if its_until <= now and its_used <= served - CREDIT then
    redis.call('HDEL', KEYS[3], runs[i])
  elseif runs[i] == run then
    used, waits_until = its_used, its_until
  elseif its_until > now then
    least_used_by_others = math.min(least_used_by_others, its_used)
  end
end

local wait = 0
if ARGV[1] == 'end' then
  if redis.call('ZREM', KEYS[2], id) == 0 then
    return 0
  end
  tokens, used = tokens + ARGV[4], used + ARGV[6]
  if tonumber(ARGV[5]) > 0 then
    requests = math.max(requests, now + ARGV[5])
  end
else
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
  if redis.call('ZSCORE', KEYS[2], id) then
    return 0 -- This call is a repeat.
  end
  local is_full = ARGV[6] ~= '0' and redis.call('ZCARD', KEYS[2]) >= tonumber(ARGV[6])
  wait = math.min(math.ceil(math.max(requests, tokens, now) - now), LONGEST_WAIT)
  if wait == 0 and (is_full or used > least_used_by_others + LEAD) then
    wait = POLL
  end
  if wait > 0 then
    waits_until = math.max(waits_until, now + wait + GRACE)
  else
    requests, tokens = math.max(requests, now - CLOCK_STEP) + ARGV[5], math.max(tokens, now - CLOCK_STEP) + ARGV[4]
    served = math.max(served, math.min(used, least_used_by_others))
    used, waits_until = used + math.max(tonumber(ARGV[4]), tonumber(ARGV[5])), 0
    redis.call('ZADD', KEYS[2], now + ARGV[7], id)
  end
end
redis.call('HSET', KEYS[1], 'requests', string.format('%.3f', requests), 'tokens', string.format('%.3f', tokens),
  'served', string.format('%.3f', served))
redis.call('HSET', KEYS[3], run, string.format('%.3f %.0f', used, waits_until))
for i = 1, 3 do
  redis.call('EXPIRE', KEYS[i], 86400)
end
return wait
