-- ARGV[1] is the identity that the server last read. In another store every key would look new.
if redis.call('HGET', notes, 'identity') ~= ARGV[1] then
  return redis.error_reply('ERR the store was emptied or replaced')
end
