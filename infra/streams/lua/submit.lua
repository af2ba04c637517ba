-- Append a client's samples to `trajectories`, once, and drop the replies that it has read.
--
-- KEYS: `trajectories`; the client's reply stream; the number of its last call;
--   `submitted`, which has for each call the id of its last entry, and how many bytes all calls have added so far.
-- ARGV: the id of the last reply that was read; the number of the client's last call; that of this one;
--   the ms for which to remember it; this call's bytes; the most bytes that clients may have in the stream;
--   then for each entry: number of arguments; names and values.
-- Returns the number of the last call that Redis has. If that is not the client's, Redis has lost the later ones, and
-- nothing is appended. Returns -1 if there is no room.
local last = redis.call('GET', KEYS[3]) or '0'
if last ~= ARGV[2] or #ARGV == 6 then
  redis.call('PEXPIRE', KEYS[3], ARGV[4])
  return tonumber(last)
end

local function total(entries)
  return entries[1] and tonumber(entries[1][2][2]) or 0
end

local newest = total(redis.call('XREVRANGE', KEYS[4], '+', '-', 'COUNT', 1))

-- The oldest call does not count, since a stream's last few entries stay when they are done.
local function is_full()
  local oldest = redis.call('XRANGE', KEYS[4], '-', '+', 'COUNT', 1)
  return oldest[1] and newest - total(oldest) > tonumber(ARGV[6])
end

local function forget_what_is_done()
  local first = redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1]
  if first then
    redis.call('XTRIM', KEYS[4], 'MINID', first[1])
  else
    redis.call('DEL', KEYS[4])
  end
end

local at, id = 7, nil
if is_full() then
  forget_what_is_done()
  if is_full() then
    return -1
  end
end
while at <= #ARGV do
  local count = tonumber(ARGV[at])
  id = redis.call('XADD', KEYS[1], '*', unpack(ARGV, at + 1, at + count))
  at = at + 1 + count
end
redis.call('SET', KEYS[3], ARGV[3], 'PX', ARGV[4])
redis.pcall('XADD', KEYS[4], id, 'bytes', string.format('%.0f', newest + ARGV[5]))
if redis.call('XLEN', KEYS[4]) % 64 == 0 then
  forget_what_is_done()
end
-- After a failover to a server whose clock is behind, that reply may be gone, and earlier ids may be unread.
if #redis.call('XRANGE', KEYS[2], ARGV[1], ARGV[1]) == 1 then
  redis.call('XTRIM', KEYS[2], 'MINID', ARGV[1])
end
return tonumber(ARGV[3])
