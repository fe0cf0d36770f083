-- CREATE INDEX IF NOT EXISTS would block the table's writers even when the index is there.
SELECT 1 WHERE to_regclass('semel_receipts') IS NOT NULL
