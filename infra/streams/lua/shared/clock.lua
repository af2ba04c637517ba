-- Returns the Unix time in ms by Redis's clock. Some managed servers refuse TIME in scripts, so the time is read from
-- the expiry of the scratch key `key`. The first write is one that a full Redis accepts.
local function clock(key)
  redis.call('DEL', key)
  redis.call('SET', key, '', 'PX', 60000)
  local now = redis.call('PEXPIRETIME', key) - 60000
  redis.call('DEL', key)
  return now
end
