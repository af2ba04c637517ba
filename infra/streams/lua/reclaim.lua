-- Take over entries whose lease has run out, and forget consumers that are long gone.
--
-- KEYS: the stream; its hash of published parts; `dead`.
-- ARGV: group; consumer; idle ms after which an entry has expired; most entries to take; deliveries after which an
--   entry must run alone, or -1; idle ms after which an empty consumer is deleted; 1 for a shadow pool, whose entries may
--   be trimmed at any time; then the ids that the caller holds.
-- Returns: {id, fields, deliveries, published parts} for each entry taken; the ids of pending entries that had been
--   deleted; 1 if an expired entry was left because it must run alone.
--
-- XAUTOCLAIM would count a delivery for entries that then do not run, so each entry is claimed by itself.
local stream, group, consumer = KEYS[1], ARGV[1], ARGV[2]
local most, shared = tonumber(ARGV[4]), tonumber(ARGV[5])
local held, holding = {}, #ARGV - 7
for i = 8, #ARGV do
  held[ARGV[i]] = true
end

local taken, deleted, suspect_left = {}, {}, 0
for _, pending in ipairs(redis.call('XPENDING', stream, group, 'IDLE', ARGV[3], '-', '+', most + holding)) do
  local id, deliveries = pending[1], pending[4]
  local alone = shared >= 0 and deliveries >= shared
  if held[id] then
    -- The caller is late with its renewal, and still at work on it.
  elseif alone and holding + #taken > 0 then
    suspect_left = 1
  else
    local entry = redis.call('XRANGE', stream, id, id)[1]
    if entry then
      redis.call('XCLAIM', stream, group, consumer, 0, id, 'RETRYCOUNT', deliveries + 1, 'JUSTID')
      taken[#taken + 1] = {id, entry[2], deliveries + 1, redis.call('HGET', KEYS[2], id) or ''}
      if alone or #taken == most then
        break
      end
    else
      if ARGV[7] == '0' then
        redis.call('XADD', KEYS[3], '*', 'dead_reason', 'it was deleted before it was finished',
          'dead_stream', stream, 'dead_group', group, 'dead_entry', id)
        deleted[#deleted + 1] = id
      end
      redis.call('XACK', stream, group, id)
      redis.call('HDEL', KEYS[2], id)
    end
  end
end

-- DELCONSUMER discards pending entries for good, so only empty consumers go. A live one returns with its next read.
for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local info = {}
  for i = 1, #flat, 2 do
    info[flat[i]] = flat[i + 1]
  end
  if info['name'] ~= consumer and info['pending'] == 0 and info['idle'] > tonumber(ARGV[6]) then
    redis.call('XGROUP', 'DELCONSUMER', stream, group, info['name'])
  end
end
return {taken, deleted, suspect_left}
