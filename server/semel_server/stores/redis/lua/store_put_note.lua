-- Sets the note ARGV[2] to ARGV[3] if it is now ARGV[4] or, without ARGV[4], if it is absent.
if redis.call('HGET', notes, ARGV[2]) ~= (ARGV[4] or false) then return 0 end
redis.call('HSET', notes, ARGV[2], ARGV[3])
return 1
