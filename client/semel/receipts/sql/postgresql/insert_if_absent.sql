-- Waits for any open transaction that has inserted the same id. Returns no row if that one won,
-- or if the transaction that the work began in has been rolled back.
INSERT INTO semel_receipts (id, namespace, scope, key, fingerprint, version, result)
SELECT %(id)s, %(namespace)s, %(scope)s, %(key)s, %(fingerprint)s, %(version)s, %(result)s
WHERE txid_status(CAST(%(transaction)s AS bigint)) IS DISTINCT FROM 'aborted'
ON CONFLICT (id) DO NOTHING
-- Semel is told of this commit, so it must be durable.
RETURNING set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)
