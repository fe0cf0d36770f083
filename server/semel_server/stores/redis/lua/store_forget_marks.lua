-- Deletes the marks of the writers below ARGV[2]. Rounding can spare one, but never take another.
for _, writer in ipairs(redis.call('HKEYS', marks)) do
  if tonumber(writer) < tonumber(ARGV[2]) then redis.call('HDEL', marks, writer) end
end
return 0
