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
  truncates bigint NOT NULL DEFAULT 0
);

-- A table skips the changes that its snapshot covers. Until it has one, it is still to be copied.
CREATE TABLE syncline.target_tables (
  link text REFERENCES syncline.target_links ON DELETE CASCADE,
  id oid, -- on the source
  source json NOT NULL,
  target regclass, -- the very table that was copied into, also after a dump and restore
  snapshot pg_lsn,
  loading bool NOT NULL DEFAULT false, -- its rows are those of an unfinished copy
  PRIMARY KEY (link, id)
);

-- Objects that are still to be created. A step is removed by the transaction that runs it, or keeps why it failed.
CREATE TABLE syncline.target_steps (
  link text REFERENCES syncline.target_links ON DELETE CASCADE,
  number int,
  step json NOT NULL,
  failure text,
  PRIMARY KEY (link, number)
);
