-- Stops counting the clients' finished calls in the middle of `trajectories`. A client calls this when it has no room.
--
-- submit.lua counts all calls since the oldest unfinished entry. Without this script, one share's slow samples would
-- hold the other clients back. The script also deletes the calls' samples, which workers of release 0.1 leave in place.
--
-- KEYS[1]  the stream `trajectories`
-- KEYS[2]  the stream `submitted`, which submit.lua describes
--
-- Returns the number of bytes that were freed.
--include replies

local MOST_BYTES, MOST_CALLS = 16 * 2 ^ 20, 8192
local groups = redis.call('EXISTS', KEYS[1]) == 1 and groups_that_count(KEYS[1]) or {}

-- Deleting the last entry that a group has read, or a later one, would keep Redis from knowing the group's lag.
local function is_finished(first, last)
  for _, info in ipairs(groups) do
    local has_read_on = is_before(last, info['last-delivered-id'])
    if not has_read_on or #redis.call('XPENDING', KEYS[1], info['name'], first, last, 1) > 0 then
      return false
    end
  end
  return #groups > 0
end

local freed, sizes, total_before = 0, {}, nil
for _, call in ipairs(redis.call('XRANGE', KEYS[2], '-', '+', 'COUNT', MOST_CALLS)) do
  local fields = as_table(call[2])
  if total_before and fields['first'] and freed < MOST_BYTES and is_finished(fields['first'], call[1]) then
    for _, entry in ipairs(redis.call('XRANGE', KEYS[1], fields['first'], call[1])) do
      redis.call('XDEL', KEYS[1], entry[1])
    end
    sizes[call[1]] = fields['bytes'] - total_before
    freed = freed + sizes[call[1]]
  end
  total_before = tonumber(fields['bytes'])
end
if freed == 0 then
  return 0
end

-- The running totals are written again without the deleted calls.
local calls, removed = redis.call('XRANGE', KEYS[2], '-', '+'), 0
redis.call('DEL', KEYS[2])
for _, call in ipairs(calls) do
  if sizes[call[1]] then
    removed = removed + sizes[call[1]]
  else
    call[2][2] = string.format('%.0f', call[2][2] - removed)
    redis.call('XADD', KEYS[2], call[1], unpack(call[2]))
  end
end
return freed
