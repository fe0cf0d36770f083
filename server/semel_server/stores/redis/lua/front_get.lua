-- The values of KEYS, in order, stopping after the one that takes the reply past ARGV[1] bytes.
-- A key that is missing, or holds something other than a string, gives an empty string.
local room = tonumber(ARGV[1])
local values = {}
for i, key in ipairs(KEYS) do
  local value = redis.pcall('GET', key)
  if type(value) ~= 'string' then value = '' end
  values[i] = value
  room = room - #value
  if room < 0 then break end
end
return values
