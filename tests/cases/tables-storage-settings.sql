-- Settings that change no value, beside statements that rebuild the table's files, are no schema change.
-- @schema
CREATE TABLE doc (id int PRIMARY KEY, body text);
CREATE TABLE stage (id int PRIMARY KEY, body text);
-- @source
INSERT INTO doc VALUES (1, repeat('a', 9000));
-- @changes
ALTER TABLE doc ALTER body SET STORAGE EXTERNAL, ALTER id SET STATISTICS 500;
VACUUM FULL doc;
INSERT INTO doc VALUES (2, repeat('b', 9000));
BEGIN;
ALTER TABLE stage ALTER body SET DEFAULT 'later';
TRUNCATE stage;
INSERT INTO stage (id) VALUES (1);
COMMIT;
