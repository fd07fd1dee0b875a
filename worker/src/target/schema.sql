-- A link's position commits with the rows that it covers.
CREATE TABLE syncline.target_links (
  link text PRIMARY KEY,
  format int NOT NULL,
  epoch bigint NOT NULL,
  position pg_lsn,
  transactions bigint NOT NULL DEFAULT 0,
  inserts bigint NOT NULL DEFAULT 0,
  updates bigint NOT NULL DEFAULT 0,
  deletes bigint NOT NULL DEFAULT 0,
  truncates bigint NOT NULL DEFAULT 0,
  settled bigint NOT NULL DEFAULT 0,
  object_edition bigint NOT NULL DEFAULT 0, -- that of the last change to a type or a function
  sync_group text,
  sync_point bigint,
  synced_at timestamptz,
  early pg_lsn[] NOT NULL DEFAULT '{}', -- the commits beyond the position that the sync point includes
  manager_group text, -- the group's id, and the round that its latest manager began with
  manager_round bigint,
  control json, -- whether import runs, and by which method
  handed_over json NOT NULL DEFAULT '[]', -- the objects that a cutover gives their source's owners and privileges
  grouping json -- which import group takes which rows, for as long as target_groups has rows for the link
);

-- For readers: the sync point that each synchronous group's rows in this database stand at.
CREATE VIEW syncline.sync_points AS
SELECT sync_group AS name, min(sync_point) AS sync_point, min(synced_at) AS synced_at
FROM syncline.target_links WHERE sync_group IS NOT NULL GROUP BY sync_group HAVING count(sync_point) = count(*);

-- Under method table, each import group has a position and counts of its own, beyond the link's.
CREATE TABLE syncline.target_groups (
  link text REFERENCES syncline.target_links ON DELETE CASCADE,
  number int,
  epoch bigint NOT NULL,
  position pg_lsn NOT NULL,
  transactions bigint NOT NULL DEFAULT 0,
  inserts bigint NOT NULL DEFAULT 0,
  updates bigint NOT NULL DEFAULT 0,
  deletes bigint NOT NULL DEFAULT 0,
  truncates bigint NOT NULL DEFAULT 0,
  settled bigint NOT NULL DEFAULT 0,
  PRIMARY KEY (link, number)
);

-- Each change that was skipped, and each row that was overridden. Rows may be deleted from here at any time.
CREATE TABLE syncline.conflicts (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  link text NOT NULL REFERENCES syncline.target_links ON DELETE CASCADE,
  settled_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  position pg_lsn NOT NULL,
  number bigint NOT NULL,
  operation text NOT NULL,
  table_name text NOT NULL,
  key text,
  sqlstate text NOT NULL,
  cause text NOT NULL,
  source_row json,
  target_rows json,
  kept text NOT NULL
);

-- A table skips the changes that its snapshot covers. Until it has one, it is still to be copied.
CREATE TABLE syncline.target_tables (
  link text REFERENCES syncline.target_links ON DELETE CASCADE,
  id bigint, -- its object id on the source, under a number for its mapping
  source json NOT NULL,
  target regclass, -- the very table that was copied into, also after a dump and restore
  snapshot pg_lsn,
  loading bool NOT NULL DEFAULT false, -- its rows are those of an unfinished copy, or of an earlier mapping
  behind bool NOT NULL DEFAULT false, -- it was copied while import went on, and lacks the changes since
  created bool NOT NULL DEFAULT false, -- the link has made it
  due pg_lsn, -- it is not to be copied before import has reached this
  PRIMARY KEY (link, id)
);

-- Objects that are still to be created. A step is removed by the transaction that runs it, or keeps why it failed.
-- A null step only keeps why a schema change was not carried.
CREATE TABLE syncline.target_steps (
  link text REFERENCES syncline.target_links ON DELETE CASCADE,
  number int,
  step json NOT NULL,
  failure text,
  PRIMARY KEY (link, number)
);
