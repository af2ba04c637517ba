-- Sorts a consumer group's unread entries into one queue for each share, and returns the queues' lengths.
--
-- A queue is a consumer named `queue:SHARE`, and its entries are that consumer's pending entries. Sorting reads every
-- entry once more, so it is left out when the order cannot matter: when all that waits belongs to one share, or when
-- the caller has room for all of it.
--
-- shared/queues.lua describes the first keys and arguments. Then:
-- KEYS[3]  the stream `submitted`
-- KEYS[4]  a list that is kept as long as all queues together, for an autoscaler to read
-- ARGV[6]  how many entries the caller has room for, or 0 to sort in any case
-- ARGV[7]  1 if the stream is `trajectories`, whose calls `submitted` describes, and otherwise 0
--
-- Returns 1 if there may be more to sort and otherwise 0, and then alternating shares and lengths.
--include replies trim queues

local function queue_lengths()
  local lengths, total = {}, 0
  for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    local info = as_table(flat)
    if info['pending'] > 0 and info['name']:sub(1, #QUEUE) == QUEUE then
      lengths[#lengths + 1] = info['name']:sub(#QUEUE + 1)
      lengths[#lengths + 1] = info['pending']
      total = total + info['pending']
    end
  end
  return lengths, total
end

local function entry_after(id)
  return redis.call('XRANGE', stream, '(' .. id, '+', 'COUNT', 1)[1]
end

local function needs_sorting(lengths)
  local position
  for _, info in ipairs(groups_that_count(stream)) do
    position = info['name'] == group and info or position
  end
  local last_read, is_described = position['last-delivered-id'], ARGV[7] == '1'
  local newest_call = redis.call('XREVRANGE', KEYS[3], '+', '-', 'COUNT', 1)[1]
  local has_only_run = not newest_call or (is_described and not is_before(last_read, newest_call[1]))
  if has_only_run and #lengths == 0 and ARGV[6] ~= '0' then
    return false
  end
  local first = entry_after(last_read)
  if not first then
    return false
  end
  local fields = as_table(first[2])
  local others_are_queued = #lengths > 2 or (lengths[1] and lengths[1] ~= share_of(fields['reply']))
  if ARGV[6] == '0' or others_are_queued or is_cancelled(fields) then
    return true
  end
  if has_only_run or (#lengths == 0 and position['lag'] and position['lag'] <= tonumber(ARGV[6])) then
    return false
  end
  local alone_since = is_described and as_table(newest_call[2])['alone_since']
  return not alone_since or is_before(first[1], alone_since) or entry_after(newest_call[1]) ~= nil
end

local function sort_some()
  while may_read_more() do
    local reply = redis.call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', 8, 'STREAMS', stream, '>')
    local entries = reply and reply[1] and reply[1][2] or {}
    for _, entry in ipairs(entries) do
      local fields = as_table(entry[2])
      count_read(fields)
      if is_cancelled(fields) then
        drop(entry[1])
      else
        enqueue(entry[1], share_of(fields['reply']))
      end
    end
    if #entries < 8 then
      return
    end
  end
end

-- A full Redis may refuse to lengthen the list, which must not stop the work.
local function show_length(total)
  local shown = redis.call('LLEN', KEYS[4])
  if total < shown then
    redis.call('LTRIM', KEYS[4], shown - total, -1)
  end
  for _ = shown + 1, total do
    redis.pcall('RPUSH', KEYS[4], 0)
  end
  if total > 0 then
    redis.call('EXPIRE', KEYS[4], 3600)
  end
end

local lengths, total = queue_lengths()
if needs_sorting(lengths) then
  sort_some()
  lengths, total = queue_lengths()
end
show_length(total)
if #dropped > 0 then
  trim(stream, group, dropped)
end
return {may_read_more() and 0 or 1, lengths}
