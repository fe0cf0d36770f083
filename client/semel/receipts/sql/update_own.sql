-- Changes no row unless the receipt is the open one that this attempt wrote.
UPDATE semel_receipts SET version = %(version)s, result = %(result)s
WHERE id = %(id)s AND result = %(own)s
