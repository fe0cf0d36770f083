-- The time of the last mark before ARGV[2], or 0.
local last = 0
for _, mark in ipairs(redis.call('HVALS', marks)) do
  local at = tonumber(string.match(mark, ' (%d+)'))
  if at < tonumber(ARGV[2]) and at > last then last = at end
end
return last
