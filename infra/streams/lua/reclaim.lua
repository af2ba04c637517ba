-- Takes over entries whose lease has expired, and deletes consumers that are long gone.
--
-- KEYS[1]  the stream
-- KEYS[2]  the stream's hash of published parts
-- KEYS[3]  the stream `dead`
-- ARGV[1]  the consumer group
-- ARGV[2]  the calling consumer
-- ARGV[3]  the idle ms after which an entry has expired
-- ARGV[4]  the most entries to take
-- ARGV[5]  the number of deliveries after which an entry must run alone, or -1 for never
-- ARGV[6]  the idle ms after which a consumer that holds nothing is deleted
-- ARGV[7]  1 for a shadow pool, whose pending entries may be trimmed at any time, and otherwise 0
-- then the ids that the caller holds
--
-- Returns a list of three:
--   {id, fields, deliveries, published parts} for each entry that was taken
--   the ids of pending entries that had been deleted from the stream
--   1 if an expired entry was left because it must run alone, and otherwise 0
--
-- Each entry is claimed by itself, because XAUTOCLAIM would count a delivery for entries that then do not run.
--include replies

local stream, group, consumer = KEYS[1], ARGV[1], ARGV[2]
local most, shared_deliveries = tonumber(ARGV[4]), tonumber(ARGV[5])
local held, holding = {}, #ARGV - 7
for i = 8, #ARGV do
  held[ARGV[i]] = true
end

-- The entries in the shares' queues (see sort.lua) look expired, but they wait for their turn.
local expired = {}
for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local info = as_table(flat)
  local name = info['name']
  if info['pending'] == 0 then
    -- DELCONSUMER discards pending entries for good, so only consumers that hold nothing are deleted.
    -- If such a consumer is alive, its next read creates it again.
    if name ~= consumer and info['idle'] > tonumber(ARGV[6]) then
      redis.call('XGROUP', 'DELCONSUMER', stream, group, name)
    end
  elseif name:sub(1, 6) ~= 'queue:' then
    for _, pending in ipairs(redis.call('XPENDING', stream, group, 'IDLE', ARGV[3], '-', '+', most + holding, name)) do
      expired[#expired + 1] = pending
    end
  end
end
table.sort(expired, function(a, b) return is_before(a[1], b[1]) end)

local taken, deleted, solo_entry_waits = {}, {}, 0
for place = 1, math.min(#expired, most + holding) do
  local pending = expired[place]
  local id, deliveries = pending[1], pending[4]
  local alone = shared_deliveries >= 0 and deliveries >= shared_deliveries
  if held[id] then
    -- The caller is late with its renewal, and is still working on the entry.
  elseif alone and holding + #taken > 0 then
    solo_entry_waits = 1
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
return {taken, deleted, solo_entry_waits}
