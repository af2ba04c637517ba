-- Records which of a client's groups are cancelled. Reward workers drop the entries of those groups.
--
-- KEYS[1]  a sorted set with the number of each cancelled group, and the member `below`
-- ARGV[1]  the set's lifetime in ms
-- ARGV[2]  the number of the oldest group that the client still waits for. It is stored as the score of `below`, and
--          stands for all earlier groups, so that the set does not grow.
-- then the numbers of the groups that have been cancelled since the last call
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', '(' .. ARGV[2]) -- After this first write, a full Redis allows the rest.
redis.call('ZADD', KEYS[1], ARGV[2], 'below')
for i = 3, #ARGV do
  redis.call('ZADD', KEYS[1], ARGV[i], ARGV[i])
end
return redis.call('PEXPIRE', KEYS[1], ARGV[1])
