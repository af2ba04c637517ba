-- Append entries to a stream, if a field of the run's state still has the value that the caller saw.
-- The field is a producer's position, or the trainer's token. So a call that is repeated, a second producer
-- and a trainer that has been replaced all append nothing.
--
-- KEYS: the stream; the state hash.
-- ARGV: field; the value that it must have; its new value; how many entries the stream keeps, or 0 for all;
--   then for each entry: number of arguments; names and values.
-- Returns 1 if the entries were appended, 0 if the field has another value, and -1 if Redis has lost the run.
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
end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
if ARGV[4] ~= '0' then
  redis.call('XTRIM', KEYS[1], 'MAXLEN', ARGV[4])
end
return 1
