-- Each writer, followed by its mark.
return redis.call('HGETALL', marks)
