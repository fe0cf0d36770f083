-- The first ARGV[5] rows with ids between ARGV[3] and ARGV[4]; only open ones if ARGV[6] is 1.
local index = ARGV[6] == '1' and open or ids
return page(redis.call('ZRANGEBYLEX', index, '(' .. ARGV[3], '(' .. ARGV[4], 'LIMIT', 0, ARGV[5]), 1)
