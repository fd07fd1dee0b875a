-- Columns that are generated always as identity arrive as they are, and can change, as a key or beside one.
-- @schema
CREATE TABLE keyed (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v text, body text);
CREATE TABLE beside (k int PRIMARY KEY, n bigint GENERATED ALWAYS AS IDENTITY, v text);
CREATE TABLE alone (n int GENERATED ALWAYS AS IDENTITY);
ALTER TABLE keyed ALTER body SET STORAGE EXTERNAL;
-- @source
INSERT INTO keyed (v, body) SELECT 'copied', repeat(md5(g::text), 200) FROM generate_series(1, 200) g;
INSERT INTO beside (k, v) SELECT g, 'copied' FROM generate_series(1, 200) g;
INSERT INTO alone SELECT FROM generate_series(1, 3);
-- @changes
UPDATE keyed SET v = 'edited';
UPDATE beside SET v = 'edited';
UPDATE keyed SET id = DEFAULT WHERE id % 10 = 0;
UPDATE beside SET n = DEFAULT, v = 'renumbered' WHERE k % 10 = 0;
UPDATE alone SET n = DEFAULT WHERE n = 2;
