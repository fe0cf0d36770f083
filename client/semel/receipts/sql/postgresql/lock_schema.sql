-- IF NOT EXISTS alone fails when several workers start together.
SELECT 1 FROM pg_advisory_xact_lock(hashtext('semel_receipts'))
