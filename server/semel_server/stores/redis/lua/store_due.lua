-- The ARGV[3] rows that are longest overdue.
return page(redis.call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, ARGV[3]), 1)
