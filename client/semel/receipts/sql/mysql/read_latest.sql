-- A plain read would keep to the snapshot that the caller's transaction began with.
SELECT fingerprint, version, result FROM semel_receipts WHERE id = %(id)s LOCK IN SHARE MODE
