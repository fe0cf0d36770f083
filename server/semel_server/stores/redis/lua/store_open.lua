-- Gives an empty Redis the format ARGV[1] and the identity ARGV[2]. Returns those that it has.
local format, notes, records = KEYS[1], KEYS[2], KEYS[3]
if redis.call('EXISTS', format, notes, records) == 0 then
  redis.call('SET', format, ARGV[1])
  redis.call('HSET', notes, 'identity', ARGV[2])
end
local version, identity = redis.call('GET', format), redis.call('HGET', notes, 'identity')
if not (version and identity) then
  return redis.error_reply('ERR some of the keys semel:store:* have been deleted')
end
return {version, identity}
