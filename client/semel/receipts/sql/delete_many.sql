DELETE FROM semel_receipts WHERE id IN (%(ids)s)
