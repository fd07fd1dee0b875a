-- Prepared transactions arrive in commit order or not at all, also when they are large, empty or change the schema.
-- @schema
CREATE TABLE parcel (id int PRIMARY KEY, label text);
CREATE TABLE depot (id int PRIMARY KEY, city text);
-- @source
ALTER DATABASE :"DBNAME" SET logical_decoding_work_mem = '64kB';
INSERT INTO parcel SELECT g, 'copied' FROM generate_series(1, 10) g;
INSERT INTO depot VALUES (1, 'Oslo'), (2, 'Bern');
-- @changes
-- the ids are shared by all databases of a server
\set early :DBNAME '-early'
\set late :DBNAME '-late'
BEGIN;
INSERT INTO parcel SELECT g, repeat('kept', 25) FROM generate_series(100, 1100) g;
SAVEPOINT doubt;
UPDATE parcel SET label = 'undone';
ROLLBACK TO doubt;
DELETE FROM parcel WHERE id = 1;
PREPARE TRANSACTION :'early';
BEGIN;
UPDATE parcel SET id = 20 WHERE id = 2;
PREPARE TRANSACTION :'late';
COMMIT PREPARED :'late';
UPDATE parcel SET label = 'overtook' WHERE id = 20;
COMMIT PREPARED :'early';
INSERT INTO parcel VALUES (1, 'key used again');
BEGIN;
UPDATE parcel SET label = repeat('never', 25) WHERE id >= 100;
TRUNCATE depot;
ALTER TABLE depot ADD never int;
PREPARE TRANSACTION :'early';
INSERT INTO parcel VALUES (21, 'meanwhile');
ROLLBACK PREPARED :'early';
BEGIN;
SELECT FROM parcel WHERE id = 3 FOR UPDATE;
PREPARE TRANSACTION :'early';
COMMIT PREPARED :'early';
BEGIN;
ALTER TABLE depot ADD docks int DEFAULT 4;
UPDATE depot SET docks = 9 WHERE id = 2;
CREATE TABLE van (plate text);
INSERT INTO van VALUES ('a'), ('b');
PREPARE TRANSACTION :'early';
ALTER TABLE parcel RENAME label TO tag;
UPDATE parcel SET tag = 'renamed' WHERE id = 4;
COMMIT PREPARED :'early';
DELETE FROM van WHERE plate = 'a';
INSERT INTO depot VALUES (3, 'Riga', 1);
