-- Replaces the table's one real record with `bench.records` rows of the same size, in the same
-- namespace, with random ids and with retention ending evenly between 2 and 24 hours from now.
-- The copies' checksums do not match their ids, and nothing reads them.
DO $$
DECLARE
    total bigint := current_setting('bench.records');
    step bigint := 22 * 3600 * 1000000::bigint / total;
    soonest bigint := semel_now() + 2 * 3600 * 1000000::bigint;
    model semel_records;
    definitions text[];
    statement text;
BEGIN
    SELECT * INTO STRICT model FROM semel_records;

    -- Building indexes afterwards is many times faster than growing them.
    SELECT array_agg(pg_get_indexdef(indexrelid)) INTO definitions
    FROM pg_index WHERE indrelid = 'semel_records'::regclass AND NOT indisprimary;
    FOR statement IN
        SELECT 'DROP INDEX ' || indexrelid::regclass
        FROM pg_index WHERE indrelid = 'semel_records'::regclass AND NOT indisprimary
    LOOP
        EXECUTE statement;
    END LOOP;
    ALTER TABLE semel_records DROP CONSTRAINT semel_records_pkey;

    TRUNCATE semel_records;
    INSERT INTO semel_records (version, reap_at, open, id, body)
    SELECT model.version, soonest + n * step, false,
        substr(model.id, 1, 4) || substr(sha256(int8send(n)), 1, 28), model.body
    FROM (SELECT generate_series(1, total)) numbers (n);

    -- Random inserts leave an index's pages about 70% full.
    ALTER TABLE semel_records ADD PRIMARY KEY (id) WITH (fillfactor = 70);
    FOREACH statement IN ARRAY definitions LOOP
        EXECUTE statement;
    END LOOP;
END $$;
