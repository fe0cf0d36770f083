-- What `semel doctor` wants to know, in the order of the fields of `Facts`. It changes nothing.
SELECT
    pg_is_in_recovery(),
    current_setting('transaction_read_only')::boolean,
    current_setting('fsync')::boolean,
    current_setting('full_page_writes')::boolean,
    current_setting('autovacuum')::boolean,
    current_setting('synchronous_standby_names'),
    -- A role outside pg_monitor sees each standby's row, but not its state.
    (SELECT count(*) FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum')),
    (SELECT count(*) FROM pg_stat_replication WHERE sync_state IS NULL),
    -- A standby stamps its replies by its own clock, so one from the future shows a fast clock.
    (SELECT coalesce(max(extract(epoch FROM reply_time - clock_timestamp())), 0)::float8
        FROM pg_stat_replication),
    (SELECT 2147483647 - max(age(datfrozenxid)) FROM pg_database),
    current_setting('neon.timeline_id', true) IS NOT NULL OR to_regproc('aurora_version') IS NOT NULL,
    extract(epoch FROM clock_timestamp())::float8
