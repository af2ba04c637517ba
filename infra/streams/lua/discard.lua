-- Deletes the large values of groups that are done, but only for the trainer that owns the run.
-- A trainer that has been replaced, as by --fresh, does not know which groups the run still needs.
--
-- KEYS[1]  the hash of large values
-- KEYS[2]  the state hash
-- ARGV[1]  the trainer's owner id
-- then the fields to delete
if redis.call('HGET', KEYS[2], 'trainer') == ARGV[1] then
  for i = 2, #ARGV do
    redis.call('HDEL', KEYS[1], ARGV[i])
  end
end
return 1
