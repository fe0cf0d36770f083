SELECT id, scope, `key` FROM semel_receipts
WHERE id > %(after)s AND namespace = %(namespace)s
  AND created_at < UTC_TIMESTAMP(6) - INTERVAL %(seconds)s SECOND
ORDER BY id
LIMIT %(limit)s
