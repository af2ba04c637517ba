-- What the scripts of a `FairConsumer` share. They all start with these keys and arguments:
--
-- KEYS[1]  the stream
-- KEYS[2]  the stream's hash of published parts
-- ARGV[1]  the consumer group
-- ARGV[2]  the calling consumer
-- ARGV[3]  the length of a worker's lease in ms
-- ARGV[4]  the prefix of clients' keys, which are in the stream's hash slot
-- ARGV[5]  1 if the workers gather this stream's entries into groups, and otherwise 0
local stream, group, consumer = KEYS[1], ARGV[1], ARGV[2]
local QUEUE = 'queue:'

-- Returns the share of the client with this id: its team, or else the client itself. A run's own share is ''.
local function share_of(client)
  return client and (client:match('^([^@]+)@') or client) or ''
end

-- Puts a pending entry into a share's queue. It counts as never delivered. It also counts as expired, so that workers
-- of release 0.1, which know no queues, take it over.
local function enqueue(id, share)
  redis.call('XCLAIM', stream, group, QUEUE .. share, 0, id, 'IDLE', ARGV[3], 'RETRYCOUNT', 0, 'JUSTID')
end

local leases = {}

-- Whether an entry's client has closed, lost its lease, or cancelled the entry's group. `fields` is a table.
-- Only a client with an "@" in its id has a lease. A member of a group is gathered first, and dropped with the whole
-- group, since otherwise the members that are already gathered would stay in Redis.
local function is_cancelled(fields)
  local client = fields['reply']
  if not client or not client:find('@', 1, true) or (ARGV[5] == '1' and fields['size']) then
    return false
  end
  local key = ARGV[4] .. client .. ':' .. (fields['round'] or '0')
  local lease = leases[key]
  if not lease then
    lease = {has_ended = redis.call('EXISTS', key) == 0, below = redis.call('ZSCORE', key .. ':cancelled', 'below')}
    leases[key] = lease
  end
  if lease.has_ended or not lease.below then
    return lease.has_ended
  end
  local number = (fields['group'] or ''):match('%d+$') or '0'
  return tonumber(number) < tonumber(lease.below) or redis.call('ZSCORE', key .. ':cancelled', number) ~= false
end

local dropped = {}

-- Acknowledges an entry without a result.
local function drop(id)
  redis.call('XACK', stream, group, id)
  redis.call('HDEL', KEYS[2], id)
  dropped[#dropped + 1] = id
end

local entries_left, bytes_left = 512, 8 * 2 ^ 20

-- Counts an entry that the script has read, so that no call keeps Redis busy for more than a few ms.
local function count_read(fields)
  entries_left = entries_left - 1
  bytes_left = bytes_left - #(fields['body'] or '') - #(fields['tokens'] or '') - #(fields['members'] or '')
end

local function may_read_more()
  return entries_left > 0 and bytes_left > 0
end
