SELECT fingerprint, version, result FROM semel_receipts WHERE id = %(id)s
