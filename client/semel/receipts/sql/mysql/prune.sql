DELETE FROM semel_receipts
WHERE namespace = %(namespace)s AND created_at < UTC_TIMESTAMP(6) - INTERVAL %(seconds)s SECOND
ORDER BY created_at
LIMIT %(limit)s
