-- Stores a value under each of KEYS. ARGV holds three items a key: the value, its lifetime in
-- milliseconds, and 1 to overwrite what is there or 0 to leave it.
for i, key in ipairs(KEYS) do
  local value, lifetime, overwrite = ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]
  if overwrite == '1' then
    redis.call('SET', key, value, 'PX', lifetime)
  else
    redis.call('SET', key, value, 'PX', lifetime, 'NX')
  end
end
return #KEYS
