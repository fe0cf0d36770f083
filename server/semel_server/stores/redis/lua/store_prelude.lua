-- The start of every script of an open store. ARGV[1] is the identity that the server opened.
local notes, records, ids, open, due = unpack(KEYS)
-- In an emptied Redis every key would look new, and be granted again.
if redis.call('HGET', notes, 'identity') ~= ARGV[1] then
  return redis.error_reply('ERR the store was emptied or replaced since this server started')
end
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- The time, then the id and row of each of list[first..] that exists. It stops after the row that
-- takes it past ARGV[2] bytes. A row is its version in 8 bytes, then its body.
local function page(list, first)
  local reply, room = {now}, tonumber(ARGV[2])
  for i = first, #list do
    local row = redis.call('HGET', records, list[i])
    if row then
      reply[#reply + 1] = list[i]
      reply[#reply + 1] = row
      room = room - (#row - 8)
      if room < 0 then break end
    end
  end
  return reply
end
