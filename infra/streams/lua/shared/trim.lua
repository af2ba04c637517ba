-- Whether each of the consumer groups has finished an entry that the group `finisher` has just acknowledged.
-- Deleting the last entry that a group has read would keep Redis from knowing the group's lag.
local function is_finished_by_all(stream, id, groups, finisher)
  for _, info in ipairs(groups) do
    if not is_before(id, info['last-delivered-id']) then
      return false
    end
    if info['name'] ~= finisher and #redis.call('XPENDING', stream, info['name'], id, id, 1) > 0 then
      return false
    end
  end
  return true
end

-- Removes the entries that no consumer group needs, after the group `finisher` has acknowledged the ids in `finished`.
-- Shadow pools are not waited for.
--
-- The stream is trimmed up to the oldest entry that a group needs: its oldest pending entry, or else the last entry
-- that it has read. But a straggler or a slow share stays pending while many later entries are finished. Trimming
-- cannot reach those entries, so each is deleted when the last group has finished it.
local function trim(stream, finisher, finished)
  local groups, oldest_needed = groups_that_count(stream), nil
  for _, info in ipairs(groups) do
    local needed = info['last-delivered-id']
    if info['pending'] > 0 then
      needed = redis.call('XPENDING', stream, info['name'], '-', '+', 1)[1][1]
    end
    if not oldest_needed or is_before(needed, oldest_needed) then
      oldest_needed = needed
    end
  end
  if not oldest_needed then
    return
  end
  -- "~" frees whole blocks only, which is cheap, and leaves the last few entries for people to look at.
  redis.call('XTRIM', stream, 'MINID', '~', oldest_needed, 'LIMIT', 0)
  for _, id in ipairs(finished) do
    if is_before(oldest_needed, id) and is_finished_by_all(stream, id, groups, finisher) then
      redis.call('XDEL', stream, id)
    end
  end
end
