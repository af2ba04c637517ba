-- Appends entries to a stream, but only if a field of the run's state still has the value that the caller expects.
--
-- The field is a producer's position, or the trainer's owner id. So nothing is appended by a producer's repeated call,
-- by a second producer that sends the same prompts, or by a trainer that has been replaced.
--
-- KEYS[1]  the stream
-- KEYS[2]  the state hash
-- KEYS[3]  only for prompts: the hash of large values
-- ARGV[1]  the field of the state
-- ARGV[2]  the value that the field must have
-- ARGV[3]  the field's new value
-- ARGV[4]  how many entries the stream keeps, or 0 for all
-- then, for each entry: its number of arguments, and its alternating names and values
--   and with KEYS[3]: the field and the content of its row's large values, which are both empty if it has none
--
-- Returns 1 if the entries were appended, 0 if the field has another value, and -1 if Redis has lost the run's state.
if redis.call('HEXISTS', KEYS[2], 'trainer') == 0 then
  return -1
end
if (redis.call('HGET', KEYS[2], ARGV[1]) or '') ~= ARGV[2] then
  return 0
end
local at = 5
while at <= #ARGV do
  local count = tonumber(ARGV[at])
  redis.call('XADD', KEYS[1], '*', unpack(ARGV, at + 1, at + count))
  at = at + 1 + count
  if KEYS[3] then
    if ARGV[at] ~= '' then
      redis.call('HSET', KEYS[3], ARGV[at], ARGV[at + 1])
    end
    at = at + 2
  end
end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
if ARGV[4] ~= '0' then
  redis.call('XTRIM', KEYS[1], 'MAXLEN', ARGV[4])
end
return 1
