-- Grants the shared device of colocate mode to an owner, and tracks the workers that hold the device.
--
-- KEYS[1]  the stream of changes, on which every role waits
-- KEYS[2]  the holders, each with the time at which its lease ends
-- KEYS[3]  the state hash, whose field `turn` is the current owner
-- KEYS[4]  the clock's scratch key
-- ARGV[1]  the action:
--            "set"    makes ARGV[2] the owner
--            "join"   adds the holder, if ARGV[2] is the owner
--            "renew"  extends the holder's lease
--            "leave"  removes the holder
--            "look"   only drops the holders that have expired, as every action does
-- ARGV[2]  an owner
-- ARGV[3]  a holder's id
-- ARGV[4]  the length of a lease in ms
--
-- Returns the current owner, the number of holders, and the id of the last change.
--include clock

local action, owner, holder = ARGV[1], ARGV[2], ARGV[3]
local now = clock(KEYS[4])
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)

if action == 'set' then
  redis.call('HSET', KEYS[3], 'turn', owner)
end
local current = redis.call('HGET', KEYS[3], 'turn') or ''
if action == 'renew' or (action == 'join' and current == owner) then
  redis.call('ZADD', KEYS[2], now + ARGV[4], holder)
elseif action == 'leave' then
  redis.call('ZREM', KEYS[2], holder)
end
if action == 'set' or action == 'leave' then
  redis.call('XADD', KEYS[1], 'MAXLEN', 32, '*', 'action', action, 'turn', owner)
end
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
return {current, redis.call('ZCARD', KEYS[2]), last and last[1] or '0-0'}
