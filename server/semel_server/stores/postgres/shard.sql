-- What a shard's schema has beyond the migrations. It is run after them, and may be run again.

-- Only version 0.2 calls these, and it has no shards.
DROP FUNCTION IF EXISTS
    semel_apply, semel_write, semel_write_one, semel_write_nothing, semel_proved, semel_last_mark;

-- A function is evaluated on a shard's worker in a statement that reads the shard's table, wherever
-- the statement comes from. A call that does not itself run there is refused, because its clock,
-- its lock timeout and its commit would be another node's. That happens while a shard moves.
CREATE OR REPLACE FUNCTION semel_incarnation() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    started timestamptz;
    path text;
BEGIN
    SELECT pg_postmaster_start_time(), pg_relation_filepath(tableoid) INTO started, path
    FROM semel_notes WHERE name = 'identity';
    IF started <> pg_postmaster_start_time() THEN
        RAISE 'a call ran on a node that does not hold its shard; if this lasts, run semel migrate'
            USING ERRCODE = 'SM001';
    END IF;
    RETURN encode(timestamptz_send(started), 'hex') || '/' || path;
END $$;

-- As in semel_read_notes. On Citus this is replaced by its value, since each node has its own
-- object ids, and a shard that moves is still the same store.
CREATE OR REPLACE FUNCTION semel_instance() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format('.%s.%s', d.oid, 'semel_notes'::regclass::oid)
    FROM pg_database d WHERE d.datname = current_database()
$$;

CREATE OR REPLACE FUNCTION semel_read_notes() RETURNS TABLE (name bytea, value bytea)
LANGUAGE plpgsql STABLE SET lock_timeout = '1s' AS $$
DECLARE
    note record;
BEGIN
    value := int8send(semel_now());
    RETURN NEXT;
    FOR note IN SELECT n.name, n.value FROM semel_notes n LOOP
        name := convert_to(note.name, 'UTF8');
        value := convert_to(note.value, 'UTF8');
        RETURN NEXT;
    END LOOP;
    RETURN QUERY VALUES
        ('instance'::bytea, convert_to(semel_instance(), 'UTF8')),
        ('incarnation', convert_to(semel_incarnation(), 'UTF8'));
END $$;

-- Has a row if commits are waiting for a standby of the node that holds the shard.
CREATE OR REPLACE FUNCTION semel_stuck_commits() RETURNS SETOF integer
LANGUAGE sql SET lock_timeout = '1s' AS $$
    SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE 'SELECT semel%'
        AND query_start < clock_timestamp() - interval '1 second' LIMIT 1
$$;

-- Shards share connections, so each function that the server calls must find its own tables.
DO $$
DECLARE
    called regprocedure;
BEGIN
    FOR called IN
        SELECT oid FROM pg_proc
        WHERE pronamespace = current_schema()::regnamespace AND proconfig IS NOT NULL
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = %I', called, current_schema());
    END LOOP;
END $$;
