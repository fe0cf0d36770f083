-- Waits for any open transaction that has inserted the same id. Changes no row if that one won.
INSERT IGNORE INTO semel_receipts
    (id, namespace, scope, `key`, fingerprint, version, result, created_at)
VALUES (
    %(id)s, %(namespace)s, %(scope)s, %(key)s, %(fingerprint)s, %(version)s, %(result)s,
    UTC_TIMESTAMP(6)
)
