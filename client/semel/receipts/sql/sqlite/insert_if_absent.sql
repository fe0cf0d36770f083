INSERT INTO semel_receipts (id, namespace, scope, key, fingerprint, version, result)
VALUES (%(id)s, %(namespace)s, %(scope)s, %(key)s, %(fingerprint)s, %(version)s, %(result)s)
ON CONFLICT (id) DO NOTHING
