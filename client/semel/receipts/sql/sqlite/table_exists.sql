SELECT 1 FROM sqlite_master WHERE name = 'semel_receipts'
