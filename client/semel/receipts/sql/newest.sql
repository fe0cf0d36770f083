SELECT id, scope, r.key FROM semel_receipts r
WHERE namespace = %(namespace)s
ORDER BY created_at DESC
LIMIT %(limit)s
