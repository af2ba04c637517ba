-- Put results into the score cache, and drop the oldest beyond its size.
--
-- KEYS: the hash of results; the list of its fields, oldest first.
-- ARGV: the most results to keep; then keys and results in turn.
for i = 2, #ARGV, 2 do
  if redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[i + 1]) == 1 then
    redis.call('RPUSH', KEYS[2], ARGV[i])
  end
end
for _ = 1, redis.call('LLEN', KEYS[2]) - ARGV[1] do
  redis.call('HDEL', KEYS[1], redis.call('LPOP', KEYS[2]))
end
return 1
