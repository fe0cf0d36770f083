DELETE FROM semel_receipts
WHERE id IN (
    SELECT id FROM semel_receipts
    WHERE namespace = %(namespace)s
      AND created_at < datetime('now', -%(seconds)s || ' seconds')
    LIMIT %(limit)s
)
