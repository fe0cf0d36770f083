SELECT id, scope, key FROM semel_receipts
WHERE id > %(after)s AND namespace = %(namespace)s
  AND created_at < datetime('now', -%(seconds)s || ' seconds')
ORDER BY id
LIMIT %(limit)s
