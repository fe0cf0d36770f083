-- Always one row. The receipt's columns are null if there is none.
SELECT txid_current(), fingerprint, version, result
FROM (SELECT) AS always LEFT JOIN semel_receipts ON id = %(id)s
