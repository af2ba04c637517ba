-- Turns a flat list of alternating names and values into a table.
local function as_table(flat)
  local values = {}
  for i = 1, #flat, 2 do
    values[flat[i]] = flat[i + 1]
  end
  return values
end

-- Whether the entry id `a` is lower than `b`.
local function is_before(a, b)
  local a_ms, a_seq = a:match('(%d+)-(%d+)')
  local b_ms, b_seq = b:match('(%d+)-(%d+)')
  if a_ms == b_ms then
    return tonumber(a_seq) < tonumber(b_seq)
  end
  return tonumber(a_ms) < tonumber(b_ms)
end

-- Returns XINFO's description of each consumer group of a stream, apart from those of shadow pools.
local function groups_that_count(stream)
  local groups = {}
  for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
    local info = as_table(flat)
    if info['name']:sub(1, 7) ~= 'shadow:' then
      groups[#groups + 1] = info
    end
  end
  return groups
end
