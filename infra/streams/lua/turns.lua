-- Whose turn it is on a shared device, and who holds the device.
--
-- KEYS: the stream of changes, on which everyone waits; the holders, with the time at which each expires;
--   the state hash, whose field `turn` says whose turn it is.
-- ARGV: "set", "join", "renew", "leave" or "look"; a turn; a holder; the lease in ms.
-- Returns: the turn; the number of holders; the id of the last change.
local action, turn, holder = ARGV[1], ARGV[2], ARGV[3]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)

if action == 'set' then
  redis.call('HSET', KEYS[3], 'turn', turn)
end
local current = redis.call('HGET', KEYS[3], 'turn') or ''
if action == 'renew' or (action == 'join' and current == turn) then
  redis.call('ZADD', KEYS[2], now + ARGV[4], holder)
elseif action == 'leave' then
  redis.call('ZREM', KEYS[2], holder)
end
if action == 'set' or action == 'leave' then
  redis.call('XADD', KEYS[1], 'MAXLEN', 32, '*', 'action', action, 'turn', turn)
end
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
return {current, redis.call('ZCARD', KEYS[2]), last and last[1] or '0-0'}
