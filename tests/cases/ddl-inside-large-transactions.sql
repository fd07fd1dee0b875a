-- Schema changes between the rows of a large transaction apply in their place, and those that are rolled back leave no trace.
-- @schema
CREATE TABLE reading (id int PRIMARY KEY, note text);
CREATE SCHEMA season;
CREATE TABLE season.score (points int);
-- @source
ALTER DATABASE :"DBNAME" SET logical_decoding_work_mem = '64kB';
INSERT INTO reading VALUES (0, 'copied');
INSERT INTO season.score VALUES (1), (2);
-- @changes
BEGIN;
INSERT INTO reading SELECT g, repeat('n', 100) FROM generate_series(1, 500) g;
ALTER TABLE reading ADD level int DEFAULT 3;
SAVEPOINT wide;
ALTER TABLE reading ADD unit date, DROP note;
INSERT INTO reading SELECT g, g, '2001-02-03' FROM generate_series(501, 1300) g;
SAVEPOINT wider;
ALTER TABLE reading ALTER level TYPE text;
CREATE TABLE scratch AS SELECT * FROM reading;
RELEASE wider;
ROLLBACK TO wide;
INSERT INTO reading VALUES (501, 'the earlier shape again', 5);
ALTER TABLE reading ADD unit text, DROP level;
INSERT INTO reading SELECT g, repeat('w', 100), 'mm' FROM generate_series(502, 1000) g;
-- only the next transaction has a row of this shape
ALTER TABLE reading ADD checked bool;
COMMIT;
UPDATE reading SET checked = true WHERE id IN (0, 501);
BEGIN;
ALTER TABLE reading RENAME TO misread;
UPDATE misread SET note = repeat('never', 25);
ROLLBACK;
DELETE FROM reading WHERE id = 1;
-- one name means two tables within a transaction, though neither table is altered
BEGIN;
INSERT INTO season.score SELECT generate_series(10, 1000);
ALTER SCHEMA season RENAME TO past;
CREATE SCHEMA season;
CREATE TABLE season.score (points int);
INSERT INTO season.score VALUES (1), (3);
DELETE FROM past.score WHERE points = 1;
COMMIT;
UPDATE season.score SET points = 4 WHERE points = 3;
