-- The start of every script of an open store.
local notes, records, ids, open, due, marks = unpack(KEYS)
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- It changes with a restart, and when a replica is promoted.
local function incarnation()
  return string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)') or ''
end

-- Whether the store has a writer's mark, or a later one. A mark is its sequence, then its time.
local function holds(writer, sequence)
  local mark = redis.call('HGET', marks, writer)
  return mark and tonumber(string.match(mark, '%d+')) >= tonumber(sequence)
end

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
