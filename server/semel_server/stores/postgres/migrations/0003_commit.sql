-- One function for each call of the server, so that settings are changed once for a write, and
-- Citus can hand a whole call to a shard's worker. Version 0.2 goes on using the earlier ones.
--
-- A function with a SET clause is one that the server calls. The others take over its settings.
-- An insert names its conflict, so it fails if the table has lost its unique key on the id.
-- A statement here has only plain variables as parameters: an array subscript crashes Citus 13.

-- Undoes a write, with the error SM001, unless the database is as the server last saw it and holds
-- the server's marks or later ones. `held` has a writer and a sequence for each of those. If the
-- call `wrote`, this leaves the new mark. With no `incarnation` there is nothing to prove.
CREATE OR REPLACE FUNCTION semel_prove(
    wrote boolean, incarnation text, standing text,
    new_writer bigint, new_sequence bigint, new_at bigint, held bigint[]
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    holds boolean := semel_incarnation() = incarnation;
    noted text;
    marked boolean;
    held_writer bigint;
    held_sequence bigint;
BEGIN
    IF incarnation IS NULL THEN
        RETURN false;
    ELSIF wrote THEN
        -- Usually the only mark held is this writer's last, and this statement finds it too.
        UPDATE semel_marks SET era = new_sequence >> 6, sequence = new_sequence, at = new_at
        WHERE writer = new_writer AND era = (new_sequence - 1) >> 6 AND sequence = new_sequence - 1;
    END IF;
    marked := FOUND;
    SELECT value INTO noted FROM semel_notes WHERE name = 'standing';
    IF holds AND coalesce(noted, '') = standing THEN
        IF marked AND held = ARRAY[new_writer, new_sequence - 1] THEN
            RETURN true;
        END IF;
        FOR i IN 1 .. cardinality(held) BY 2 LOOP
            held_writer := held[i];
            held_sequence := held[i + 1];
            IF marked AND held_writer = new_writer THEN
                holds := holds AND held_sequence < new_sequence;
            ELSE
                PERFORM FROM semel_marks
                WHERE writer = held_writer AND era >= held_sequence >> 6
                    AND sequence >= held_sequence
                LIMIT 1;
                holds := holds AND FOUND;
            END IF;
        END LOOP;
        IF holds THEN
            IF wrote AND NOT marked THEN
                INSERT INTO semel_marks AS m
                VALUES (new_writer, new_sequence >> 6, new_sequence, new_at)
                ON CONFLICT (writer, era) DO UPDATE
                SET sequence = excluded.sequence, at = excluded.at
                WHERE m.sequence < excluded.sequence;
            END IF;
            RETURN true;
        END IF;
    END IF;
    RAISE 'Semel undid a write, to check the database first' USING ERRCODE = 'SM001';
END $$;

-- Inserts each row if absent (expected 0), or replaces or deletes it (no body) if its version
-- matches. Returns the ids that it wrote, joined.
--
-- Inserts go first, then the rest, each in id order. A replace never waits for an insert, whose
-- row it cannot see, so two calls cannot deadlock. Postgres can neither hash nor merge on
-- `= ANY`, so each join's only plan is to look the ids up one by one, in the order given.
CREATE OR REPLACE FUNCTION semel_write_rows(
    ids bytea[], expected bigint[], bodies bytea[], reap_ats bigint[], opens boolean[],
    new_version bigint
) RETURNS bytea LANGUAGE plpgsql AS $$
DECLARE
    inserted bytea;
    replaced bytea;
    deleted bytea;
BEGIN
    IF 0 = ANY (expected) THEN
        WITH done AS (
            INSERT INTO semel_records (id, version, body, reap_at, open)
            SELECT u.id, new_version, u.body, u.reap_at, u.open
            FROM unnest(ids, expected, bodies, reap_ats, opens) u (id, old, body, reap_at, open)
            WHERE u.old = 0
            ON CONFLICT (id) DO NOTHING
            RETURNING id
        )
        SELECT string_agg(id, '') INTO inserted FROM done;
    END IF;
    IF array_position(bodies, NULL) IS NOT NULL THEN
        -- The rows to replace and those to delete must be locked in one order.
        PERFORM FROM semel_records WHERE id = ANY (ids) ORDER BY id FOR UPDATE;
        WITH done AS (
            DELETE FROM semel_records r USING unnest(ids, expected, bodies) u (id, old, body)
            WHERE u.body IS NULL AND r.id = ANY (ARRAY[u.id]) AND r.version = ANY (ARRAY[u.old])
            RETURNING r.id
        )
        SELECT string_agg(id, '') INTO deleted FROM done;
    END IF;
    IF 0 <> ANY (expected) THEN
        WITH done AS (
            UPDATE semel_records r
            SET version = new_version, body = u.body, reap_at = u.reap_at, open = u.open
            FROM unnest(ids, expected, bodies, reap_ats, opens) u (id, old, body, reap_at, open)
            WHERE u.old <> 0 AND u.body IS NOT NULL
                AND r.id = ANY (ARRAY[u.id]) AND r.version = ANY (ARRAY[u.old])
            RETURNING r.id
        )
        SELECT string_agg(id, '') INTO replaced FROM done;
    END IF;
    RETURN coalesce(inserted, '') || coalesce(replaced, '') || coalesce(deleted, '');
END $$;

-- Returns the time in 8 bytes, then the ids written. It fails as a whole if a row stays locked.
-- With `skip_locked` it passes over such rows, at the cost of a subtransaction for each write.
CREATE OR REPLACE FUNCTION semel_commit(
    ids bytea[], expected bigint[], bodies bytea[], reap_ats bigint[], opens boolean[],
    new_version bigint, deadline bigint, skip_locked boolean,
    incarnation text, standing text, new_writer bigint, new_sequence bigint, new_at bigint,
    held bigint[]
) RETURNS bytea LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off SET lock_timeout = '100ms'
AS $$
DECLARE
    now bigint := semel_now();
    setting text := semel_commit_durably();
    written bytea := '';
    proved boolean;
BEGIN
    IF now > deadline THEN
        NULL;
    ELSIF NOT skip_locked THEN
        written := semel_write_rows(ids, expected, bodies, reap_ats, opens, new_version);
    ELSE
        setting := set_config('lock_timeout', '1ms', true);
        FOR i IN 1 .. cardinality(ids) LOOP
            BEGIN
                written := written || semel_write_rows(
                    ids[i:i], expected[i:i], bodies[i:i], reap_ats[i:i], opens[i:i], new_version);
            EXCEPTION WHEN lock_not_available THEN
                NULL;
            END;
        END LOOP;
        setting := set_config('lock_timeout', '100ms', true);
    END IF;
    proved := semel_prove(
        written <> '', incarnation, standing, new_writer, new_sequence, new_at, held);
    RETURN int8send(now) || written;
END $$;

-- semel_commit for one insert or replace. A lone caller is spared the arrays.
CREATE OR REPLACE FUNCTION semel_commit_one(
    row_id bytea, expected bigint, new_body bytea, new_reap_at bigint, new_open boolean,
    new_version bigint, deadline bigint,
    incarnation text, standing text, new_writer bigint, new_sequence bigint, new_at bigint,
    held bigint[]
) RETURNS bytea LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off SET lock_timeout = '100ms'
AS $$
DECLARE
    now bigint := semel_now();
    setting text := semel_commit_durably();
    proved boolean;
BEGIN
    IF now > deadline THEN
        NULL;
    ELSIF expected = 0 THEN
        INSERT INTO semel_records (id, version, body, reap_at, open)
        VALUES (row_id, new_version, new_body, new_reap_at, new_open)
        ON CONFLICT (id) DO NOTHING;
    ELSE
        UPDATE semel_records
        SET version = new_version, body = new_body, reap_at = new_reap_at, open = new_open
        WHERE id = row_id AND version = expected;
    END IF;
    proved := semel_prove(FOUND, incarnation, standing, new_writer, new_sequence, new_at, held);
    RETURN CASE WHEN FOUND THEN int8send(now) || row_id ELSE int8send(now) END;
END $$;

-- Commits a mark and nothing else.
CREATE OR REPLACE FUNCTION semel_commit_mark(
    incarnation text, standing text, new_writer bigint, new_sequence bigint, new_at bigint,
    held bigint[]
) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '100ms'
AS $$
BEGIN
    PERFORM semel_commit_durably();
    RETURN semel_prove(true, incarnation, standing, new_writer, new_sequence, new_at, held);
END $$;

-- semel_read, which fails with SM001 in any other incarnation. That is checked after the read,
-- which may have waited for a restore and then seen an empty table.
CREATE OR REPLACE FUNCTION semel_read_in(ids bytea[], room bigint, incarnation text)
RETURNS TABLE (id bytea, version bigint, body bytea)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off SET lock_timeout = '1s'
AS $$
BEGIN
    version := semel_now();
    RETURN NEXT;
    FOR id, version, body IN
        SELECT r.id, r.version, r.body FROM semel_records r WHERE r.id = ANY (ids) ORDER BY r.id
    LOOP
        RETURN NEXT;
        room := room - octet_length(body);
        EXIT WHEN room < 0;
    END LOOP;
    IF semel_incarnation() IS DISTINCT FROM incarnation THEN
        RAISE 'Semel gave up a read, to check the database first' USING ERRCODE = 'SM001';
    END IF;
END $$;
