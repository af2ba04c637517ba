-- Publish the results of pending entries, acknowledge them, and trim what every group is done with.
--
-- KEYS: the stream; its hash of published parts; then the streams to publish to, clients' reply streams last.
-- ARGV: group; how many KEYS are not reply streams; the reply streams' time to live in ms; then for each entry:
--   id; its number of parts, or 0 to acknowledge it in any case; number of outputs; and for each output:
--     part, or -1; index in KEYS; number of arguments; names and values.
-- Returns the ids that are no longer pending.
--
-- A script is not rolled back, and only its first write is checked against maxmemory.
-- So every XADD comes before any other write: a full Redis refuses the whole call, and changes nothing.
local stream, parts_key, group = KEYS[1], KEYS[2], ARGV[1]
local settled, to_acknowledge = {}, {}
local states = {} -- id: false if it is not pending, else a string with a "1" for each published part
local had_parts = {}

local at = 4
while at <= #ARGV do
  local id, parts, outputs = ARGV[at], tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2])
  at = at + 3
  if states[id] == nil then
    states[id] = #redis.call('XPENDING', stream, group, id, id, 1) == 1 and ''
    if not states[id] then
      settled[#settled + 1] = id
    end
  end
  local state = states[id]
  for _ = 1, outputs do
    local part, key, count = tonumber(ARGV[at]), KEYS[tonumber(ARGV[at + 1])], tonumber(ARGV[at + 2])
    local wanted = state
    if state and part >= 0 then
      if state == '' then
        state = redis.call('HGET', parts_key, id) or ''
        had_parts[id] = true
      end
      state = state .. string.rep('0', math.max(parts, part + 1) - #state)
      wanted = state:sub(part + 1, part + 1) == '0'
      state = state:sub(1, part) .. '1' .. state:sub(part + 2)
    end
    if wanted then
      redis.call('XADD', key, '*', unpack(ARGV, at + 3, at + 2 + count))
    end
    at = at + 3 + count
  end
  if state and (parts == 0 or state == string.rep('1', parts)) then
    to_acknowledge[#to_acknowledge + 1] = id
    settled[#settled + 1] = id
    state = false
  end
  states[id] = state
end

for id in pairs(had_parts) do
  if states[id] then
    redis.call('HSET', parts_key, id, states[id])
  else
    redis.call('HDEL', parts_key, id)
  end
end
for i = tonumber(ARGV[2]) + 1, #KEYS do
  redis.call('PEXPIRE', KEYS[i], ARGV[3])
end
if #to_acknowledge == 0 then
  return settled
end
redis.call('XACK', stream, group, unpack(to_acknowledge))

local function is_before(a, b)
  local a_ms, a_seq = a:match('(%d+)-(%d+)')
  local b_ms, b_seq = b:match('(%d+)-(%d+)')
  if a_ms == b_ms then
    return tonumber(a_seq) < tonumber(b_seq)
  end
  return tonumber(a_ms) < tonumber(b_ms)
end

local oldest_needed
for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
  local info = {}
  for i = 1, #flat, 2 do
    info[flat[i]] = flat[i + 1]
  end
  local needed = info['last-delivered-id']
  if info['pending'] > 0 then
    needed = redis.call('XPENDING', stream, info['name'], '-', '+', 1)[1][1]
  end
  if not oldest_needed or is_before(needed, oldest_needed) then
    oldest_needed = needed
  end
end
-- "~" frees whole blocks only, which is cheap, and leaves the last few entries for people to look at.
redis.call('XTRIM', stream, 'MINID', '~', oldest_needed)
return settled
