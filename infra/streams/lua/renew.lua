-- Restart the lease of entries that a consumer is still working on. This works at maxmemory too.
--
-- KEYS: the stream.
-- ARGV: group; consumer; then the ids.
--
-- XCLAIM would take an entry back from a new owner, and would drop a deleted one without a word: both are checked.
local stream, group, consumer = KEYS[1], ARGV[1], ARGV[2]
for i = 3, #ARGV do
  local id = ARGV[i]
  local pending = redis.call('XPENDING', stream, group, id, id, 1)[1]
  if pending and pending[2] == consumer and #redis.call('XRANGE', stream, id, id) == 1 then
    redis.call('XCLAIM', stream, group, consumer, 0, id, 'RETRYCOUNT', pending[4], 'JUSTID')
  end
end
return 1
