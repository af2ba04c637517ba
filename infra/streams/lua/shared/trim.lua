-- Trims the entries that no consumer group needs. A group needs its oldest pending entry, or else the last entry that
-- it has read. Shadow pools are not waited for.
--
-- Shares finish their entries out of order, so `finished`, the ids that were just acknowledged, may lie behind an entry
-- that is still needed. A stream of groups has only one consumer group, and there they are deleted at once.
local function trim(stream, finished)
  local oldest_needed
  for _, info in ipairs(groups_that_count(stream)) do
    local needed = info['last-delivered-id']
    if stream:find('}:groups:', 1, true) then
      for _, id in ipairs(finished) do
        if is_before(id, needed) then -- Deleting the last entry that was read would hide the group's lag.
          redis.call('XDEL', stream, id)
        end
      end
    end
    if info['pending'] > 0 then
      needed = redis.call('XPENDING', stream, info['name'], '-', '+', 1)[1][1]
    end
    if not oldest_needed or is_before(needed, oldest_needed) then
      oldest_needed = needed
    end
  end
  -- "~" frees whole blocks only, which is cheap, and leaves the last few entries for people to look at.
  redis.call('XTRIM', stream, 'MINID', '~', oldest_needed or '0-0', 'LIMIT', 0)
end
