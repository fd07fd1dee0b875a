-- Rows are found while the replica identity moves between indexes, and by whole rows while columns come and go.
-- @schema
CREATE TABLE locker (door int NOT NULL, badge int NOT NULL, holder text);
CREATE UNIQUE INDEX by_door ON locker (door) INCLUDE (holder);
CREATE UNIQUE INDEX by_badge ON locker (badge);
ALTER TABLE locker REPLICA IDENTITY USING INDEX by_door;
CREATE TABLE tally (item text, spare int, amount int, doubled int GENERATED ALWAYS AS (amount * 2) STORED);
-- @source
INSERT INTO locker SELECT g, g, 'copied' FROM generate_series(1, 8) g;
INSERT INTO tally VALUES ('nut', 1, 1), ('nut', 2, 1), ('bolt', 3, NULL), ('pin', 4, 4);
-- @changes
BEGIN;
UPDATE locker SET badge = 10 WHERE door = 1;
UPDATE locker SET door = 20, holder = NULL WHERE door = 2;
ALTER TABLE locker REPLICA IDENTITY USING INDEX by_badge;
UPDATE locker SET door = 2 WHERE door = 1;
UPDATE locker SET badge = 1 WHERE door = 20;
DELETE FROM locker WHERE door = 3;
ALTER TABLE locker REPLICA IDENTITY FULL;
UPDATE locker SET door = 3, badge = 3 WHERE door = 4;
ALTER TABLE locker REPLICA IDENTITY USING INDEX by_door;
DELETE FROM locker WHERE door = 3;
COMMIT;
REINDEX INDEX CONCURRENTLY by_door;
UPDATE locker SET door = 50 WHERE door = 5;
DROP INDEX by_door;
UPDATE locker SET door = 7 WHERE door = 6;
DELETE FROM locker WHERE badge = 7;
-- two rows become twins, and none of them physically holds the new column
ALTER TABLE tally DROP spare, ADD counted bool NOT NULL DEFAULT false;
UPDATE tally SET amount = 2 WHERE ctid = (SELECT min(ctid) FROM tally WHERE item = 'nut');
ALTER TABLE tally ALTER counted SET DEFAULT true;
INSERT INTO tally (item) VALUES ('bolt');
DELETE FROM tally WHERE item = 'bolt' AND NOT counted;
