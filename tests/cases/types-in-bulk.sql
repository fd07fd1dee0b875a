-- Arrays, domains, enums and differing types also arrive when there are enough rows to be applied as sets.
-- @schema
CREATE TYPE mood AS ENUM ('low', 'high');
CREATE DOMAIN temper AS mood;
CREATE DOMAIN code AS varchar(8) CHECK (VALUE <> '');
CREATE TABLE lists (id int[] PRIMARY KEY, moods mood[], codes code[], grid text[]);
CREATE TABLE kinds (t temper, c code, m mood, n numeric(8, 2), PRIMARY KEY (t, c));
CREATE TABLE bag (a int, b text, m mood, f float8, j json, tags text[] DEFAULT '{a}');
CREATE TABLE widened (id int PRIMARY KEY, m mood, ok bool, at date, ns int[]);
-- @target
DROP TABLE widened;
CREATE TABLE widened (id bigint PRIMARY KEY, m text, ok bool, at timestamp, ns bigint[]);
-- @changes
INSERT INTO lists SELECT ARRAY[g, 1], '{low,NULL}', ARRAY['c' || g], ARRAY[['a', NULL], [E'\t', g::text]] FROM generate_series(1, 300) g;
INSERT INTO kinds SELECT (enum_range(NULL::mood))[g % 2 + 1], 'c' || g, 'low', g / 7.0 FROM generate_series(1, 300) g;
INSERT INTO bag SELECT nullif(g % 20, 0), nullif(g % 3, 0), 'low', g % 2 / 3.0, '{ }' FROM generate_series(1, 600) g;
INSERT INTO widened SELECT g, 'low', g % 2 = 0, date '2020-01-01' + g, ARRAY[g] FROM generate_series(1, 300) g;
SELECT pg_sleep(0.2);
UPDATE lists SET moods = '{high}' WHERE id[1] % 2 = 0;
DELETE FROM lists WHERE id[1] % 3 = 0;
UPDATE kinds SET m = 'high', n = NULL WHERE t::mood = 'low';
DELETE FROM kinds WHERE c LIKE '%7';
DELETE FROM bag WHERE ctid IN (SELECT ctid FROM bag WHERE a IS NULL OR a < 9 LIMIT 200);
UPDATE bag SET m = 'high' WHERE ctid IN (SELECT ctid FROM bag LIMIT 150);
UPDATE widened SET m = 'high', at = NULL WHERE ok;
DELETE FROM widened WHERE id % 5 = 0;
-- @check
SELECT * FROM lists ORDER BY id;
SELECT * FROM kinds ORDER BY c;
SELECT bag::text FROM bag ORDER BY 1;
SELECT id, m, ok, at::date, ns FROM widened ORDER BY id;
