return {now, redis.call('HGETALL', notes)}
