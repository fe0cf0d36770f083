-- Marks, by which a server proves that the database still holds what it acknowledged.

-- Each writer has one row, which nobody else changes, so no commit waits for another.
-- A long transaction, such as a dump, keeps every old version of a row. With `era` in the key a
-- lookup meets 64 of those at most, and all updates but one in 64 still leave the index alone.
CREATE TABLE semel_marks (
    writer   bigint NOT NULL,
    era      bigint NOT NULL,  -- sequence >> 6. A generated column is compiled for every write.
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

-- Ends a write, and passes its reply on. It undoes the write, with the error SM001, unless the
-- database is as the server last saw it and holds the server's marks or later ones. It leaves a
-- mark if the reply holds more than the time.
--
-- `marks` has the new mark's writer, sequence and time, then a writer and a sequence for each mark
-- to be held. Usually that is only the same writer's last, and one statement does it all.
CREATE FUNCTION semel_proved(reply bytea, incarnation text, standing text, marks bigint[])
RETURNS bytea LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off SET lock_timeout = '100ms'
AS $$
DECLARE
    marked boolean;
    holds boolean;
BEGIN
    IF octet_length(reply) > 8 THEN
        UPDATE semel_marks SET era = marks[2] >> 6, sequence = marks[2], at = marks[3]
        WHERE writer = marks[1] AND era = (marks[2] - 1) >> 6 AND sequence = marks[2] - 1
            AND coalesce((SELECT value FROM semel_notes WHERE name = 'standing'), '') = standing;
    END IF;
    marked := FOUND;
    holds := semel_incarnation() = incarnation;
    IF holds AND NOT marked THEN
        holds := coalesce((SELECT value FROM semel_notes WHERE name = 'standing'), '') = standing;
    END IF;
    FOR i IN 4 .. cardinality(marks) BY 2 LOOP
        CONTINUE WHEN marked AND marks[i] = marks[1] AND marks[i + 1] < marks[2];
        PERFORM FROM semel_marks m
        WHERE m.writer = marks[i] AND m.era >= marks[i + 1] >> 6 AND m.sequence >= marks[i + 1]
            AND NOT (marked AND m.writer = marks[1])
        LIMIT 1;
        holds := holds AND FOUND;
    END LOOP;
    IF holds IS NOT true THEN
        RAISE 'Semel undid a write, to check the database first' USING ERRCODE = 'SM001';
    ELSIF NOT marked AND octet_length(reply) > 8 THEN
        INSERT INTO semel_marks AS m VALUES (marks[1], marks[2] >> 6, marks[2], marks[3])
        ON CONFLICT (writer, era) DO UPDATE SET sequence = excluded.sequence, at = excluded.at
        WHERE m.sequence < excluded.sequence;
    END IF;
    RETURN reply;
END $$;

-- Stands in for a write where only a mark is wanted.
CREATE FUNCTION semel_write_nothing() RETURNS bytea LANGUAGE sql AS $$
    SELECT int8send(semel_now()) || '\x00'::bytea WHERE semel_commit_durably() IS NOT NULL
$$;

-- The positions, from 1, of the marks that the database lacks. semel_proved repeats the lookup,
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

CREATE FUNCTION semel_forget_marks(below bigint) RETURNS void
LANGUAGE sql SET lock_timeout = '1s' AS $$
    DELETE FROM semel_marks WHERE writer < below
$$;
