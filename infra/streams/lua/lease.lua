-- The right to be a run's one trainer. The lease key shows that its holder lives; the state's `trainer` field
-- fences its writes, and changes only when another trainer takes over.
--
-- KEYS: the lease; the state hash.
-- ARGV: "acquire", "renew" or "release"; the trainer's token; the lease in ms.
-- Returns 0 on success. Else "acquire" returns the Unix ms at which the holder's lease ends, and the others -1.
local action, token = ARGV[1], ARGV[2]
local holder = redis.call('GET', KEYS[1])
if action == 'acquire' then
  if holder and holder ~= token then
    return redis.call('PEXPIRETIME', KEYS[1])
  end
  redis.call('SET', KEYS[1], token, 'PX', ARGV[3])
  redis.call('HSET', KEYS[2], 'trainer', token)
elseif action == 'release' then
  if holder == token then
    redis.call('DEL', KEYS[1])
  end
elseif redis.call('HGET', KEYS[2], 'trainer') ~= token then
  return -1
elseif holder then
  redis.call('PEXPIRE', KEYS[1], ARGV[3]) -- unlike SET, this is allowed at maxmemory
else
  redis.call('SET', KEYS[1], token, 'PX', ARGV[3])
end
return 0
