-- Append a client's samples to `trajectories`, and drop the replies that it has read.
-- A repeated call has samples scored twice, and the client keeps the first score of each.
--
-- KEYS: `trajectories`; the client's reply stream.
-- ARGV: the id of the last reply that was read; then for each entry: number of arguments; names and values.
local at = 2
while at <= #ARGV do
  local count = tonumber(ARGV[at])
  redis.call('XADD', KEYS[1], '*', unpack(ARGV, at + 1, at + count))
  at = at + 1 + count
end
if redis.call('EXISTS', KEYS[2]) == 1 then
  redis.call('XTRIM', KEYS[2], 'MINID', ARGV[1])
end
return 1
