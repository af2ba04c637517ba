-- Finishes pending entries: publishes their outputs, acknowledges them, and trims what no consumer group needs.
-- An entry that is no longer pending publishes nothing, so each result is published once.
--
-- KEYS[1]  the stream that the entries are from
-- KEYS[2]  that stream's hash of published parts
-- then the streams to publish to, and their hashes of gathered members
-- ARGV[1]  the consumer group
-- ARGV[2]  the prefix of clients' reply streams
-- ARGV[3]  the lifetime of a reply stream in ms
-- then, for each entry:
--   its id
--   its number of parts, or 0 to acknowledge it whatever it publishes
--   its number of outputs
--   and for each output:
--     its part, or -1
--     the index in KEYS of its stream
--     0, or for a member of a combined entry: the index in KEYS of the hash, the group's id, its position, the size
--     its number of arguments, and its alternating names and values
--
-- Returns the ids that are no longer pending.
--
-- Redis does not roll a script back, and checks only a script's first write against maxmemory. So all outputs are
-- written before any acknowledgement: a full Redis then refuses the whole call, and nothing changes.
--include replies trim

local stream, parts_key, group = KEYS[1], KEYS[2], ARGV[1]
local settled, to_acknowledge = {}, {}
-- For each id: false if the entry is not pending, or else a string that has a "1" for each published part.
local states = {}
local had_parts = {}

-- Stores one member of a combined entry. ARGV[first..last] are the member's fields, and ARGV[last] is its content.
-- When all members have arrived, publishes the combined entry to the stream `key`.
local function gather(key, hash, group_id, position, size, first, last)
  if redis.call('HSETNX', hash, group_id .. ':' .. position, ARGV[last]) == 0 then
    return
  end
  if redis.call('HINCRBY', hash, group_id, 1) < size then
    return
  end
  local members = {}
  for i = 0, size - 1 do
    members[#members + 1] = redis.call('HGET', hash, group_id .. ':' .. i) or ''
    redis.call('HDEL', hash, group_id .. ':' .. i)
  end
  redis.call('HDEL', hash, group_id)
  local fields = {unpack(ARGV, first, last)}
  fields[#fields - 1], fields[#fields] = 'members', table.concat(members)
  redis.call('XADD', key, '*', unpack(fields))
end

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
    local part, key, hash = tonumber(ARGV[at]), KEYS[tonumber(ARGV[at + 1])], KEYS[tonumber(ARGV[at + 2])]
    local first = at + (hash and 7 or 4)
    local last = first - 1 + tonumber(ARGV[first - 1])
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
    if wanted and hash then
      gather(key, hash, ARGV[at + 3], ARGV[at + 4], tonumber(ARGV[at + 5]), first, last)
    elseif wanted then
      redis.call('XADD', key, '*', unpack(ARGV, first, last))
    end
    at = last + 1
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
for _, key in ipairs(KEYS) do
  if key:sub(1, #ARGV[2]) == ARGV[2] then
    redis.call('PEXPIRE', key, ARGV[3])
  end
end
if #to_acknowledge == 0 then
  return settled
end
redis.call('XACK', stream, group, unpack(to_acknowledge))
trim(stream, group, to_acknowledge)
return settled
