-- Applies `Sieve.passes` to rows with ids between ARGV[2] and ARGV[3]. It stops once ARGV[4] have
-- passed, or it has examined ARGV[5] rows or ARGV[6] bytes. ARGV[7] is the sieve's `scope_at`.
-- Its endings, seals and tags follow, each as a count and then the items.
-- Returns the last id that it examined, or an empty string if none is left. The ids that passed
-- follow.
local at, position = tonumber(ARGV[7]), 8

local function next_list()
  local first = position + 1
  position = first + tonumber(ARGV[position])
  return {unpack(ARGV, first, position - 1)}
end

local endings = next_list()
local seals = next_list()
local tags = next_list()

local function among(list, value)
  for _, item in ipairs(list) do
    if item == value then return true end
  end
  return false
end

-- A row has 8 bytes before its body, and Lua counts from 1.
local function passes(row)
  local header, first, second = string.byte(row, at + 9, at + 11)
  if not second then return true end
  if string.byte(row, 9) ~= 1 or string.byte(row, 14) ~= 0xdc then
    return not among(seals, string.sub(row, 9, 17)) or among(tags, string.sub(row, 26, 27))
  end
  local last = at + 9
  if header >= 0xa0 and header <= 0xbf then
    last = last + header - 0xa0
  elseif header == 0xd9 then
    last = last + 1 + first
  elseif header == 0xda then
    last = last + 2 + first * 256 + second
  else
    return true
  end
  for _, ending in ipairs(endings) do
    if string.sub(row, last - #ending + 1, last) == ending then return true end
  end
  return false
end

local list = redis.call('ZRANGEBYLEX', ids, '(' .. ARGV[2], '(' .. ARGV[3], 'LIMIT', 0, ARGV[5])
local reply, limit, most, room = {''}, tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
for i, id in ipairs(list) do
  local row = redis.call('HGET', records, id)
  if row then
    if passes(row) then reply[#reply + 1] = id end
    room = room - #row
  end
  if #reply > limit or i == most or room < 0 then
    reply[1] = id
    break
  end
end
return reply
