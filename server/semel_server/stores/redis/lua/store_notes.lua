return {now, incarnation(), redis.call('HGETALL', notes)}
