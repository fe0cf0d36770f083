-- Marks, by which a server proves that the database still holds what it acknowledged.

-- Each writer has one row, which nobody else changes, so no commit waits for another.
-- A long transaction, such as a dump, keeps every old version of a row. With `era` in the key a
-- lookup meets 64 of those at most, and all updates but one in 64 still leave the index alone.
CREATE TABLE semel_marks (
    writer   bigint NOT NULL,
    era      bigint NOT NULL GENERATED ALWAYS AS (sequence >> 6) STORED,
    sequence bigint NOT NULL,
    at       bigint NOT NULL,
    PRIMARY KEY (writer, era)
) WITH (fillfactor = 50);

-- Whoever could serve before still can.
DO $$
DECLARE
    held record;
BEGIN
    FOR held IN
        SELECT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS role
        FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) a
        WHERE c.oid = 'semel_notes'::regclass AND a.privilege_type = 'UPDATE'
    LOOP
        EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON semel_marks TO %s', held.role);
    END LOOP;
END $$;

-- A wait for a standby that is cancelled shows only as a warning, which must reach the server.
CREATE OR REPLACE FUNCTION semel_commit_durably() RETURNS text LANGUAGE sql AS $$
    SELECT concat(
        CASE WHEN current_setting('synchronous_commit') NOT IN ('on', 'remote_apply')
            THEN set_config('synchronous_commit', 'on', true) END,
        CASE WHEN current_setting('client_min_messages') = 'error'
            THEN set_config('client_min_messages', 'warning', true) END)
$$;

-- It changes with a restart, a failover, another database, and a table that is made or loaded anew.
CREATE FUNCTION semel_incarnation() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT encode(timestamptz_send(pg_postmaster_start_time()), 'hex')
        || '/' || pg_relation_filepath('semel_marks')
$$;

-- Whether the database is as a server last saw it, and holds these marks or later ones.
CREATE FUNCTION semel_holds(incarnation text, standing text, writers bigint[], sequences bigint[])
RETURNS boolean LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off SET lock_timeout = '100ms'
AS $$
BEGIN
    FOR i IN 1 .. cardinality(writers) LOOP
        PERFORM FROM semel_marks m
        WHERE m.writer = writers[i] AND m.era >= sequences[i] >> 6 AND m.sequence >= sequences[i]
        LIMIT 1;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN semel_incarnation() = incarnation
        AND coalesce((SELECT value FROM semel_notes WHERE name = 'standing'), '') = standing;
END $$;

-- Passes on the reply of a write, and leaves a mark if that holds more than the time.
CREATE FUNCTION semel_marked(reply bytea, new_writer bigint, new_sequence bigint, new_at bigint)
RETURNS bytea LANGUAGE plpgsql STRICT
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off SET lock_timeout = '100ms'
AS $$
BEGIN
    IF octet_length(reply) > 8 THEN
        UPDATE semel_marks SET sequence = new_sequence, at = new_at
        WHERE writer = new_writer AND era = (new_sequence - 1) >> 6 AND sequence < new_sequence;
        IF NOT FOUND THEN
            INSERT INTO semel_marks (writer, sequence, at) VALUES (new_writer, new_sequence, new_at)
            ON CONFLICT DO NOTHING;
        END IF;
    END IF;
    RETURN reply;
END $$;

-- Stands in for a write where only a mark is wanted.
CREATE FUNCTION semel_write_nothing() RETURNS bytea LANGUAGE sql AS $$
    SELECT int8send(semel_now()) || '\x00'::bytea WHERE semel_commit_durably() IS NOT NULL
$$;

-- The positions, from 1, of the marks that the database lacks. semel_holds repeats the lookup,
-- because a call would cost every write more than the lookup does.
CREATE FUNCTION semel_lacking(writers bigint[], sequences bigint[]) RETURNS SETOF integer
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '1s'
AS $$
BEGIN
    FOR i IN 1 .. cardinality(writers) LOOP
        PERFORM FROM semel_marks m
        WHERE m.writer = writers[i] AND m.era >= sequences[i] >> 6 AND m.sequence >= sequences[i];
        IF NOT FOUND THEN
            RETURN NEXT i;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION semel_last_mark(before bigint) RETURNS bigint
LANGUAGE sql STABLE SET lock_timeout = '1s' AS $$
    SELECT coalesce(max(at), 0) FROM semel_marks WHERE at < before
$$;
