-- The sequence has a value once the fence is sealed. Unlike a row, that is seen from every snapshot.
CREATE SEQUENCE IF NOT EXISTS {fence};
GRANT SELECT ON SEQUENCE {fence} TO pg_database_owner;

-- The sequence has another id in a database that is restored from a dump, which therefore takes writes.
DO $do$ BEGIN EXECUTE replace($function$
  CREATE OR REPLACE FUNCTION {fence}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  BEGIN
    PERFORM pg_advisory_xact_lock_shared({outer}) WHERE pg_current_xact_id_if_assigned() IS NULL;
    PERFORM pg_advisory_xact_lock_shared({inner});
    IF pg_sequence_last_value('{fence}') IS NOT NULL AND '{fence}'::regclass::oid = '{id}' THEN
      RAISE 'table %.% has moved to another database, and takes no more writes here', TG_TABLE_SCHEMA, TG_TABLE_NAME
        USING ERRCODE = 'read_only_sql_transaction', HINT = 'Connect to the database that it was cut over to.';
    END IF;
    RETURN NULL;
  END $$
$function$, '{id}', '{fence}'::regclass::oid::text); END $do$;
