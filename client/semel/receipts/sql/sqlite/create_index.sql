CREATE INDEX IF NOT EXISTS semel_receipts_by_age ON semel_receipts (namespace, created_at)
