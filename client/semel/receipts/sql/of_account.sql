-- The account follows the first colon of a scope, since one in the operation is escaped.
SELECT id, scope, version, result FROM semel_receipts
WHERE id > %(after)s AND namespace = %(namespace)s
  AND substr(scope, instr(scope, ':')) IN (%(first)s, %(second)s, %(third)s)
ORDER BY id
LIMIT %(limit)s
