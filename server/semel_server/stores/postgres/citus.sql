-- Makes the current schema a distributed one, and has Citus hand each of the server's calls whole
-- to the worker that holds it. The call is then a transaction of that worker alone, with the
-- function's own settings, and an error in its commit is the call's error. It may be run again.
DO $$
DECLARE
    here regnamespace := current_schema()::regnamespace;
    called regprocedure;
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION semel_instance() RETURNS text LANGUAGE sql STABLE AS %L',
        format('SELECT %L', semel_instance()));
    IF NOT EXISTS (SELECT FROM pg_dist_schema WHERE schemaid = here) THEN
        PERFORM citus_schema_distribute(here);
    END IF;
    -- The workers need the functions that the others call, too.
    PERFORM create_distributed_function(oid) FROM pg_proc
    WHERE pronamespace = here AND proconfig IS NULL;
    FOR called IN SELECT oid FROM pg_proc WHERE pronamespace = here AND proconfig IS NOT NULL LOOP
        -- Citus cannot make a generic plan for an insert from arrays.
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = force_custom_plan', called);
        PERFORM create_distributed_function(called, colocate_with => here || '.semel_records');
    END LOOP;
END $$;
