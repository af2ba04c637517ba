-- Takes entries away from the consumer that holds them: it drops those that are cancelled, or returns them to their
-- queues.
--
-- shared/queues.lua describes the first keys and arguments. Then:
-- ARGV[6]  "cancelled" to drop the entries that are cancelled, or "return" to return all of them
-- then, for each entry: its id, and its fields `reply`, `round` and `group`
--
-- Returns the ids of the entries that were dropped.
--include replies trim queues

for i = 7, #ARGV, 4 do
  local id = ARGV[i]
  if ARGV[6] == 'return' then
    local pending = redis.call('XPENDING', stream, group, id, id, 1)[1]
    if pending and pending[2] == consumer and #redis.call('XRANGE', stream, id, id) == 1 then
      enqueue(id, share_of(ARGV[i + 1]))
    end
  elseif is_cancelled({reply = ARGV[i + 1], round = ARGV[i + 2], group = ARGV[i + 3]}) then
    drop(id)
  end
end
if #dropped > 0 then
  trim(stream, group, dropped)
end
return dropped
