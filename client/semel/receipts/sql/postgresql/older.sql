SELECT id, scope, key FROM semel_receipts
WHERE id > %(after)s AND namespace = %(namespace)s
  AND created_at < statement_timestamp() - make_interval(secs => %(seconds)s)
ORDER BY id
LIMIT %(limit)s
