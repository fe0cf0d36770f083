-- Changes no row unless the receipt is the open one that this attempt wrote.
UPDATE semel_receipts SET version = %(version)s, result = %(result)s
WHERE id = %(id)s AND result = %(own)s
-- Semel is told of this commit, so it must be durable.
RETURNING set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)
