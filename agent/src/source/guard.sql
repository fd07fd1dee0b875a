-- Keeps a linked table's updates and deletes working when a statement takes its key away.
CREATE OR REPLACE FUNCTION syncline.guard() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
DECLARE
  touched record;
  publication name;
BEGIN
  FOR touched IN
    SELECT c.oid, {identified} AS identified, c.relreplident = 'f' AS is_full,
      EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped) AS has_virtual
    FROM pg_class c
    WHERE c.oid IN (SELECT id FROM syncline.source_tables)
      AND c.oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode ~ '^(Access|ShareUpdate)Exclusive')
  LOOP
    IF touched.has_virtual AND (touched.is_full OR NOT touched.identified) THEN
      -- No identity can serve, so the table leaves its links, which stops them.
      FOR publication IN
        SELECT pubname FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
        WHERE prrelid = touched.oid AND pubname IN (SELECT 'syncline_' || link FROM syncline.source_links)
      LOOP
        EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', publication, touched.oid::regclass);
      END LOOP;
    ELSE
      PERFORM syncline.mend_identity(touched.oid);
    END IF;
  END LOOP;
EXCEPTION WHEN OTHERS THEN
  RAISE LOG 'syncline.guard: %', SQLERRM;
END $$;

DO $$ BEGIN
  CREATE EVENT TRIGGER syncline_guard ON ddl_command_end
  WHEN TAG IN ('ALTER TABLE', 'DROP INDEX', 'DROP TYPE', 'DROP DOMAIN', 'DROP FUNCTION', 'DROP COLLATION', 'DROP EXTENSION', 'DROP SCHEMA')
  EXECUTE FUNCTION syncline.guard();
  ALTER EVENT TRIGGER syncline_guard ENABLE ALWAYS;
EXCEPTION WHEN duplicate_object THEN NULL;
END $$;
