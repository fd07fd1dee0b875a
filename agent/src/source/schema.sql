CREATE TABLE syncline.source_links (
  link text PRIMARY KEY,
  format int NOT NULL,
  epoch bigint NOT NULL,
      name text,
    scope jsonb, -- its definition's patterns, for the event trigger
    timeline bigint, -- the one that its worker is known to be on

    exported json, -- how far its queue files have come
  commands text[] NOT NULL DEFAULT '{}' -- the latest that raised an event
);

-- Each linked table, and each partitioned table above one, as the stream last described it.
CREATE TABLE syncline.source_tables (
    link text REFERENCES syncline.source_links ON DELETE CASCADE,
    id oid,
    signature text,
    known jsonb,
    edition bigint NOT NULL DEFAULT 0, -- where the log ended when it was described
    refilled bigint NOT NULL DEFAULT 0,
    published bool NOT NULL DEFAULT false,
    parents oid[],
    targets jsonb, -- what its rules made of it then
    PRIMARY KEY (link, id)
);
CREATE INDEX ON syncline.source_tables USING gin (parents);

-- The tables that have been rewritten since they were described. Adding a row here waits for no lock.
CREATE TABLE syncline.rewrites (
    link text,
    id oid,
    entry uuid DEFAULT gen_random_uuid(),
    PRIMARY KEY (link, id, entry)
);

-- Each other object as the stream last described it, by its catalog.
CREATE TABLE syncline.source_objects (
    link text REFERENCES syncline.source_links ON DELETE CASCADE,
    class oid,
    id oid,
    signature text,
    known jsonb,
    edition bigint, -- of its last change, if that can bear on which rows a table takes
    PRIMARY KEY (link, id, class)
);

-- The rules that shape a table's changes, for the transactions that commit from each position on.
CREATE TABLE syncline.source_mappings (
    link text REFERENCES syncline.source_links ON DELETE CASCADE,
    id oid,
    since pg_lsn,
    needs_full bool NOT NULL, -- set only on the latest
    bound json NOT NULL,
    PRIMARY KEY (id, link, since)
);

-- The replica identity that each table had before it was given FULL.
CREATE TABLE syncline.identities (
  id regclass PRIMARY KEY, -- the very table, also after a dump and restore
  identity "char" NOT NULL,
  index name
);

-- A row is deleted by the transaction that inserts it. It only needs to pass through the log.
CREATE TABLE syncline.events (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  link text NOT NULL,
  event text NOT NULL
);

-- Raises an event for one link, or for all that read this database. It acts once its transaction has been imported.
CREATE FUNCTION syncline.event(code int, link text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF (code BETWEEN 1 AND 255) IS NOT TRUE THEN
    RAISE 'an event code is a number from 1 to 255' USING ERRCODE = 'invalid_parameter_value';
  END IF;
  INSERT INTO syncline.events (link, event)
  SELECT l.link, json_build_object('code', code::text) FROM syncline.source_links l WHERE coalesce(l.name = event.link, event.link IS NULL);
  IF NOT FOUND THEN
    RAISE 'no link named % reads this database', event.link USING ERRCODE = 'undefined_object';
  END IF;
  DELETE FROM syncline.events;
END $$;
REVOKE ALL ON FUNCTION syncline.event FROM PUBLIC;

-- Gives FULL to a table with no usable key, or whose mapping needs it, and takes it back once neither holds: under FULL,
-- the column list of somebody else's publication would make updates fail. Returns the identity that it set, if any.
CREATE FUNCTION syncline.mend_identity(table_id oid) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  wanted text;
  -- A filtered or merged table needs it as soon as it can hold large values.
  needed bool := EXISTS (
    SELECT FROM (SELECT DISTINCT ON (link) * FROM syncline.source_mappings WHERE id = table_id ORDER BY link, since <> '0/0', since DESC) AS latest
    WHERE needs_full OR (SELECT reltoastrelid <> 0 FROM pg_class WHERE oid = table_id)
      AND bound::jsonb @? '$.bindings[*].mapped ? (@.mode == "merge" || exists(@.filter.condition))');
BEGIN
  IF EXISTS (SELECT FROM pg_class c WHERE c.oid = table_id AND (NOT {identified} OR needed AND c.relreplident <> 'f')) THEN
    wanted := 'FULL';
    INSERT INTO syncline.identities
    SELECT c.oid, c.relreplident, (
      SELECT i.relname FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = c.oid AND indisreplident)
    FROM pg_class c WHERE c.oid = table_id
    ON CONFLICT (id) DO UPDATE SET identity = excluded.identity, index = excluded.index;
  ELSIF NOT needed THEN
    DELETE FROM syncline.identities USING pg_class c
    WHERE id = table_id AND c.oid = id AND identity = 'd' AND c.relreplident = 'f' AND {has_primary_key}
    RETURNING 'DEFAULT' INTO wanted;
  END IF;
  IF wanted IS NOT NULL THEN
    EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', table_id::regclass, wanted);
  END IF;
  RETURN wanted;
END $$;
REVOKE ALL ON FUNCTION syncline.mend_identity FROM PUBLIC;

-- The database's owner can still dump it.
GRANT USAGE ON SCHEMA syncline TO pg_database_owner;
GRANT SELECT ON syncline.source_links, syncline.source_tables, syncline.rewrites, syncline.source_objects, syncline.source_mappings,
  syncline.identities, syncline.events TO pg_database_owner;
