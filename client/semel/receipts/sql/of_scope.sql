SELECT id, scope, version, result FROM semel_receipts
WHERE id > %(after)s AND namespace = %(namespace)s AND scope = %(scope)s
ORDER BY id
LIMIT %(limit)s
