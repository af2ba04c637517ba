-- Takes the oldest entries of some shares' queues, and drops the cancelled entries that it meets on the way.
--
-- shared/queues.lua describes the first keys and arguments. Then:
-- KEYS[3]  the stream `dead`
-- ARGV[6…] alternating shares and numbers of entries
--
-- Returns {id, fields, published parts} for each entry that was taken.
--include replies trim queues

local taken = {}

local function take(id)
  local entry = redis.call('XRANGE', stream, id, id)[1]
  if not entry then
    redis.call('XADD', KEYS[3], '*', 'dead_reason', 'it was deleted before it was finished',
      'dead_stream', stream, 'dead_group', group, 'dead_entry', id)
    return drop(id)
  end
  local fields = as_table(entry[2])
  if is_cancelled(fields) then
    count_read(fields)
    drop(id)
  else
    redis.call('XCLAIM', stream, group, consumer, 0, id, 'RETRYCOUNT', 1, 'JUSTID')
    taken[#taken + 1] = {id, entry[2], redis.call('HGET', KEYS[2], id) or ''}
  end
end

for i = 6, #ARGV, 2 do
  local goal = #taken + tonumber(ARGV[i + 1])
  repeat
    local waiting = redis.call('XPENDING', stream, group, '-', '+', goal - #taken, QUEUE .. ARGV[i])
    for _, pending in ipairs(waiting) do
      take(pending[1])
    end
  until #waiting == 0 or #taken == goal or not may_read_more()
end
if #dropped > 0 then
  trim(stream, group, dropped)
end
return taken
