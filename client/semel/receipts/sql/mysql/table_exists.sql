-- CREATE TABLE would commit the caller's transaction even when the table is there.
SELECT 1 FROM information_schema.tables
WHERE table_schema = DATABASE() AND table_name = 'semel_receipts'
