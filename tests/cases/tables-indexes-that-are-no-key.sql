-- Keyless rows are found beside partial, expression, hash, block-range and nullable unique indexes, in any partition of the target.
-- @schema
CREATE FUNCTION ceiling_for(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n * 10';
CREATE TABLE visit (room int, guest text, nights int);
CREATE UNIQUE INDEX ON visit (room) WHERE nights > ceiling_for(1);
CREATE INDEX ON visit (lower(guest));
CREATE INDEX ON visit USING hash (guest);
CREATE INDEX ON visit USING brin (nights);
CREATE TABLE seat (number int UNIQUE, guest text);
CREATE TABLE meal (hour int, dish text);
-- @source
INSERT INTO visit VALUES (1, 'Ann', 20), (1, 'ann', 2), (1, 'ann', 2), (1, NULL, 3), (NULL, NULL, NULL), (2, 'Bo', 30);
INSERT INTO seat VALUES (NULL, 'Ann'), (NULL, 'Bo'), (NULL, 'Bo'), (1, 'Cy');
INSERT INTO meal VALUES (8, 'egg'), (13, 'soup'), (13, 'soup'), (19, 'fish'), (NULL, 'nuts');
-- @target
DROP TABLE meal;
CREATE TABLE meal (cook text DEFAULT 'local', dish text, hour int) PARTITION BY RANGE (hour);
CREATE TABLE meal_early PARTITION OF meal FOR VALUES FROM (0) TO (12);
CREATE TABLE meal_other PARTITION OF meal DEFAULT PARTITION BY LIST (dish);
CREATE TABLE meal_soup (hour int, cook text, dish text);
ALTER TABLE meal_other ATTACH PARTITION meal_soup FOR VALUES IN ('soup');
CREATE TABLE meal_rest PARTITION OF meal_other DEFAULT;
CREATE INDEX ON meal (cook, hour);
-- @changes
UPDATE visit SET nights = 4 WHERE ctid = (SELECT min(ctid) FROM visit WHERE guest = 'ann');
UPDATE visit SET nights = 1 WHERE guest = 'Ann';
UPDATE visit SET nights = 40 WHERE room = 1 AND guest IS NULL;
DELETE FROM visit WHERE room IS NULL OR guest = 'Bo';
UPDATE seat SET number = NULL WHERE number = 1;
UPDATE seat SET number = 1 WHERE ctid = (SELECT min(ctid) FROM seat WHERE guest = 'Bo');
DELETE FROM seat WHERE guest = 'Ann';
-- the first rows of all partitions have the same physical position
DELETE FROM meal WHERE dish = 'egg';
UPDATE meal SET dish = 'stew' WHERE ctid = (SELECT min(ctid) FROM meal WHERE dish = 'soup');
UPDATE meal SET hour = 7 WHERE hour IS NULL;
ALTER TABLE meal ADD price int DEFAULT 5;
UPDATE meal SET dish = 'soup', price = 6 WHERE dish = 'fish';
-- @check
SELECT * FROM visit ORDER BY 1, 2, 3;
SELECT * FROM seat ORDER BY 1, 2;
SELECT hour, dish, price FROM meal ORDER BY 1, 2;
