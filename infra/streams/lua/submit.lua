-- Appends a client's samples to `trajectories` exactly once, and trims the replies that the client has read.
--
-- The client numbers its calls. Redis remembers the last number, so a repeated call adds nothing, and the client
-- notices when Redis has lost calls. A call without entries only asks for that number.
--
-- KEYS[1]  the stream `trajectories`
-- KEYS[2]  the client's reply stream
-- KEYS[3]  the client's lease, whose value is the number of its last call
-- KEYS[4]  the stream `submitted`. It has one entry for each call of any client, under the id of the call's last
--          sample, with these fields:
--            bytes        the running total of the bytes that all calls have added
--            first        the id of the call's first sample
--            share        the client's share
--            alone_since  the id from which on all entries up to this call's last belong to that share
--          Clients of release 0.1 write only `bytes`.
-- ARGV[1]  the id of the last reply that the client has read
-- ARGV[2]  the number of the client's previous call
-- ARGV[3]  the number of this call
-- ARGV[4]  the length of the lease in ms
-- ARGV[5]  the bytes that this call adds
-- ARGV[6]  the most bytes that all clients together may have in `trajectories`
-- ARGV[7]  the client's share
-- ARGV[8]  the number of the lease, which becomes each entry's `round`
-- then, for each entry: its number of arguments, and its alternating names and values
--
-- Returns the number of the last call that Redis has, which is ARGV[3] if this call has been applied. A number below
-- ARGV[2] means that Redis has lost the later calls, and nothing is appended. Returns -1 if there is no room, and -2
-- if the lease has ended.
--include replies

local last = redis.call('GET', KEYS[3])
if last ~= ARGV[2] or #ARGV == 8 then
  return tonumber(last or -2)
end

local function running_total(entries)
  return entries[1] and tonumber(entries[1][2][2]) or 0
end

local newest_calls = redis.call('XREVRANGE', KEYS[4], '+', '-', 'COUNT', 1)
local newest = running_total(newest_calls)

-- The oldest call's bytes do not count, because a stream keeps its last few entries even when they are finished.
local function is_full()
  local oldest = redis.call('XRANGE', KEYS[4], '-', '+', 'COUNT', 1)
  return oldest[1] and newest - running_total(oldest) > tonumber(ARGV[6])
end

local function forget_finished_calls()
  local first = redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1]
  if first then
    redis.call('XTRIM', KEYS[4], 'MINID', first[1])
  else
    redis.call('DEL', KEYS[4])
  end
end

if is_full() then
  forget_finished_calls()
  if is_full() then
    return -1
  end
end

local alone_since
if newest_calls[1] then
  local call = as_table(newest_calls[1][2])
  if call['share'] == ARGV[7] and #redis.call('XRANGE', KEYS[1], '(' .. newest_calls[1][1], '+', 'COUNT', 1) == 0 then
    alone_since = call['alone_since']
  end
end

local at, first, id = 9, nil, nil
while at <= #ARGV do
  local count = tonumber(ARGV[at])
  if ARGV[8] == '0' then
    id = redis.call('XADD', KEYS[1], '*', unpack(ARGV, at + 1, at + count))
  else
    id = redis.call('XADD', KEYS[1], '*', 'round', ARGV[8], unpack(ARGV, at + 1, at + count))
  end
  first = first or id
  at = at + 1 + count
end
redis.call('SET', KEYS[3], ARGV[3], 'PX', ARGV[4])
redis.pcall('XADD', KEYS[4], id, 'bytes', string.format('%.0f', newest + ARGV[5]),
  'first', first, 'share', ARGV[7], 'alone_since', alone_since or first)
if redis.call('XLEN', KEYS[4]) % 64 == 0 then
  forget_finished_calls()
end
-- After a failover to a server whose clock is behind, the last reply that was read may be gone, and replies with
-- lower ids may be unread. So the reply stream is trimmed only if that reply still exists.
if #redis.call('XRANGE', KEYS[2], ARGV[1], ARGV[1]) == 1 then
  redis.call('XTRIM', KEYS[2], 'MINID', ARGV[1])
end
return tonumber(ARGV[3])
