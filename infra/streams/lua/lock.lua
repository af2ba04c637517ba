-- Take, renew or release a lock.
--
-- KEYS: the lock.
-- ARGV: "take" or "release"; the caller's token; the lease in ms.
-- Returns 0 if another holds it.
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[2] then
  return 0
end
if ARGV[1] == 'release' then
  redis.call('DEL', KEYS[1])
elseif holder then
  redis.call('PEXPIRE', KEYS[1], ARGV[3]) -- unlike SET, this is allowed at maxmemory
else
  redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
end
return 1
