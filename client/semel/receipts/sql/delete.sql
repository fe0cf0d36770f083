DELETE FROM semel_receipts WHERE id = %(id)s
