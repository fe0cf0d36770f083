-- ARGV[2] is the deadline. ARGV[3] is the proof, or empty: a JSON array of the incarnation, the
-- standing, the new mark's writer and value, and pairs of a writer and a sequence to be held.
-- Five items follow for each write: the id, the expected version (empty to insert), the row (empty
-- to delete), reap_at, and 1 if the row is open.
-- Returns the time, then the ids that were not written. Or nothing, if the proof fails.
--
-- A full Redis refuses a script's command that takes memory, unless the script has already written.
-- So inserts go first and are refused, and each other write starts by removing something: owners
-- can still complete, and the reaper can still free space.
local proof = ARGV[3] ~= '' and cjson.decode(ARGV[3])
if proof then
  if proof[1] ~= incarnation() or proof[2] ~= (redis.call('HGET', notes, 'standing') or '') then
    return {}
  end
  for i = 5, #proof, 2 do
    if not holds(proof[i], proof[i + 1]) then return {} end
  end
end

local reply = {now}
local late = now > tonumber(ARGV[2])
local refusal, changed = nil, false

for i = 4, #ARGV, 5 do
  if ARGV[i + 1] == '' then
    local id, inserted = ARGV[i], 0
    if not late then inserted = redis.pcall('HSETNX', records, id, ARGV[i + 2]) end
    if inserted == 1 then
      redis.call('ZADD', ids, 0, id)
      redis.call('ZADD', due, ARGV[i + 3], id)
      if ARGV[i + 4] == '1' then redis.call('ZADD', open, 0, id) end
    else
      reply[#reply + 1] = id
      -- A key that exists has only lost, and is worth reading.
      if inserted ~= 0 and redis.call('HEXISTS', records, id) == 0 then refusal = inserted end
    end
  end
end

for i = 4, #ARGV, 5 do
  if ARGV[i + 1] ~= '' then
    local id = ARGV[i]
    local old = redis.call('HGET', records, id)
    if late or not old or string.sub(old, 1, 8) ~= ARGV[i + 1] then
      reply[#reply + 1] = id
    else
      changed = true
      redis.call('ZREM', open, id)
      if ARGV[i + 2] == '' then
        redis.call('HDEL', records, id)
        redis.call('ZREM', ids, id)
        redis.call('ZREM', due, id)
      else
        redis.call('HSET', records, id, ARGV[i + 2])
        redis.call('ZADD', due, ARGV[i + 3], id)
        if ARGV[i + 4] == '1' then redis.call('ZADD', open, 0, id) end
      end
    end
  end
end

if refusal and not changed then return refusal end
local count = (#ARGV - 3) / 5
if proof and (#reply - 1 < count or count == 0) then
  redis.call('HSET', marks, proof[3], proof[4])
end
return reply
