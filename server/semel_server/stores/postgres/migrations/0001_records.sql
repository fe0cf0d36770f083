-- Times are microseconds since the epoch, by this database's clock.

CREATE TABLE semel_records (
    version bigint  NOT NULL,
    reap_at bigint  NOT NULL,
    open    boolean NOT NULL,  -- in progress or in doubt
    id      bytea   PRIMARY KEY,
    body    bytea   NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.05);

CREATE INDEX semel_records_reap_at ON semel_records (reap_at);
CREATE INDEX semel_records_open ON semel_records (id) WHERE open;

CREATE TABLE semel_notes (
    name  text PRIMARY KEY,
    value text NOT NULL
);

INSERT INTO semel_notes VALUES ('identity', replace(gen_random_uuid()::text, '-', ''));

-- The server's statements are functions. They keep their plans and settings without prepared
-- statements or session state, so they work unchanged behind a pooler in transaction mode.
-- Sequential and bitmap scans are off because a plan made on an empty table would keep them.
-- Each has a lock timeout, or a locked table would collect the backends of abandoned calls.

CREATE FUNCTION semel_now() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (extract(epoch FROM statement_timestamp()) * 1000000)::bigint
$$;

-- Makes the current transaction's commit durable, whatever the role or database defaults to.
CREATE FUNCTION semel_commit_durably() RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_commit') NOT IN ('on', 'remote_apply')
        THEN set_config('synchronous_commit', 'on', true) END
$$;

-- The three readers return the time as a first row without an id. Each stops after the row that
-- takes it past `room` bytes.

CREATE FUNCTION semel_read(ids bytea[], room bigint)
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
END $$;

CREATE FUNCTION semel_scan(after bytea, before bytea, most bigint, open_only boolean, room bigint)
RETURNS TABLE (id bytea, version bigint, body bytea)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_custom_plan
SET jit = off SET lock_timeout = '1s'
AS $$
BEGIN
    version := semel_now();
    RETURN NEXT;
    FOR id, version, body IN
        SELECT r.id, r.version, r.body FROM semel_records r
        WHERE r.id > after AND r.id < before AND (r.open OR NOT open_only)
        ORDER BY r.id LIMIT most
    LOOP
        RETURN NEXT;
        room := room - octet_length(body);
        EXIT WHEN room < 0;
    END LOOP;
END $$;

CREATE FUNCTION semel_due(most bigint, room bigint)
RETURNS TABLE (id bytea, version bigint, body bytea)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '1s'
AS $$
DECLARE
    now bigint := semel_now();
BEGIN
    version := now;
    RETURN NEXT;
    FOR id, version, body IN
        SELECT r.id, r.version, r.body FROM semel_records r
        WHERE r.reap_at <= now ORDER BY r.reap_at LIMIT most
    LOOP
        RETURN NEXT;
        room := room - octet_length(body);
        EXIT WHEN room < 0;
    END LOOP;
END $$;

-- Inserts each row if absent (expected 0), or replaces or deletes it (no body) if its version
-- matches. Returns the ids that it wrote, joined.
--
-- Inserts go first, then the rest, each in id order. A replace never waits for an insert, whose
-- row it cannot see, so two calls cannot deadlock.
CREATE FUNCTION semel_apply(
    ids bytea[], expected bigint[], bodies bytea[], reap_ats bigint[], opens boolean[],
    new_version bigint
) RETURNS bytea LANGUAGE plpgsql AS $$
DECLARE
    inserted bytea := '';
    changed bytea[] := '{}';
    w record;
BEGIN
    IF 0 = ANY (expected) THEN
        WITH done AS (
            INSERT INTO semel_records (id, version, body, reap_at, open)
            SELECT u.id, new_version, u.body, u.reap_at, u.open
            FROM unnest(ids, expected, bodies, reap_ats, opens) u (id, old, body, reap_at, open)
            WHERE u.old = 0
            ON CONFLICT DO NOTHING
            RETURNING id
        )
        SELECT coalesce(string_agg(id, ''), '') INTO inserted FROM done;
    END IF;
    IF 0 = ALL (expected) THEN
        RETURN inserted;
    END IF;
    -- One row at a time: a join's order, and so its lock order, would be the planner's choice.
    FOR w IN
        SELECT * FROM unnest(ids, expected, bodies, reap_ats, opens) u (id, old, body, reap_at, open)
        WHERE u.old <> 0
    LOOP
        IF w.body IS NULL THEN
            DELETE FROM semel_records WHERE id = w.id AND version = w.old;
        ELSE
            UPDATE semel_records
            SET version = new_version, body = w.body, reap_at = w.reap_at, open = w.open
            WHERE id = w.id AND version = w.old;
        END IF;
        IF FOUND THEN
            changed := changed || w.id;
        END IF;
    END LOOP;
    RETURN inserted || (SELECT coalesce(string_agg(id, ''), '') FROM unnest(changed) id);
END $$;

-- Returns the time in 8 bytes, then the ids written. It fails as a whole if a row stays locked.
-- With `skip_locked` it passes over such rows, at the cost of a subtransaction for each write.
CREATE FUNCTION semel_write(
    ids bytea[], expected bigint[], bodies bytea[], reap_ats bigint[], opens boolean[],
    new_version bigint, deadline bigint, skip_locked boolean
) RETURNS bytea LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan
SET jit = off SET lock_timeout = '100ms'
AS $$
DECLARE
    now bigint := semel_now();
    reply bytea := int8send(now);
    setting text := semel_commit_durably();
BEGIN
    IF now > deadline THEN
        RETURN reply;
    END IF;
    IF NOT skip_locked THEN
        RETURN reply || semel_apply(ids, expected, bodies, reap_ats, opens, new_version);
    END IF;
    setting := set_config('lock_timeout', '1ms', true);
    FOR i IN 1 .. cardinality(ids) LOOP
        BEGIN
            reply := reply || semel_apply(
                ids[i:i], expected[i:i], bodies[i:i], reap_ats[i:i], opens[i:i], new_version);
        EXCEPTION WHEN lock_not_available THEN
            NULL;
        END;
    END LOOP;
    RETURN reply;
END $$;

-- semel_write for one insert or replace. A lone caller is spared the arrays, a third of its cost.
CREATE FUNCTION semel_write_one(
    row_id bytea, expected bigint, new_body bytea, new_reap_at bigint, new_open boolean,
    new_version bigint, deadline bigint
) RETURNS bytea LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET lock_timeout = '100ms'
AS $$
DECLARE
    now bigint := semel_now();
    setting text := semel_commit_durably();
BEGIN
    IF now > deadline THEN
        RETURN int8send(now);
    ELSIF expected = 0 THEN
        INSERT INTO semel_records (id, version, body, reap_at, open)
        VALUES (row_id, new_version, new_body, new_reap_at, new_open)
        ON CONFLICT DO NOTHING;
    ELSE
        UPDATE semel_records
        SET version = new_version, body = new_body, reap_at = new_reap_at, open = new_open
        WHERE id = row_id AND version = expected;
    END IF;
    RETURN CASE WHEN FOUND THEN int8send(now) || row_id ELSE int8send(now) END;
END $$;

-- The time comes first, as a row without a name. The note 'instance' is made of object ids, which
-- a standby shares and which a dump or a template does not carry over.
CREATE FUNCTION semel_read_notes() RETURNS TABLE (name bytea, value bytea)
LANGUAGE sql STABLE SET lock_timeout = '1s' AS $$
    SELECT NULL, int8send(semel_now())
    UNION ALL
    SELECT convert_to(n.name, 'UTF8'), convert_to(n.value, 'UTF8') FROM semel_notes n
    UNION ALL
    SELECT 'instance', convert_to(format('.%s.%s', d.oid, 'semel_notes'::regclass::oid), 'UTF8')
    FROM pg_database d WHERE d.datname = current_database()
$$;

CREATE FUNCTION semel_put_note(note text, new_value text, expected text) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
BEGIN
    PERFORM semel_commit_durably();
    IF expected IS NULL THEN
        INSERT INTO semel_notes VALUES (note, new_value) ON CONFLICT DO NOTHING;
    ELSE
        UPDATE semel_notes SET value = new_value WHERE name = note AND value = expected;
    END IF;
    RETURN FOUND;
END $$;
