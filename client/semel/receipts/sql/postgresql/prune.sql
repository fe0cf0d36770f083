WITH gone AS (
    DELETE FROM semel_receipts
    WHERE id IN (
        SELECT id FROM semel_receipts
        WHERE namespace = %(namespace)s
          AND created_at < statement_timestamp() - make_interval(secs => %(seconds)s)
        LIMIT %(limit)s
        FOR UPDATE SKIP LOCKED
    )
    RETURNING 1
)
SELECT count(*) FROM gone
