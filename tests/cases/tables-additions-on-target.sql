-- The target's own collation, generated column, foreign key and replica triggers act there without losing a row.
-- @schema
CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TABLE login (name text COLLATE caseless PRIMARY KEY, visits int);
CREATE TABLE alias (name text PRIMARY KEY, visits int);
CREATE TABLE shelf (id serial PRIMARY KEY, width int, area int GENERATED ALWAYS AS (width * 2) STORED);
CREATE TABLE book (id int PRIMARY KEY, shelf int REFERENCES shelf);
CREATE TABLE loan (book int, days int);
-- @source
INSERT INTO login VALUES ('ann', 1), ('bo', 1), (U&'ren\00E9', 1);
INSERT INTO alias SELECT * FROM login;
INSERT INTO shelf (width) VALUES (10), (20);
INSERT INTO book VALUES (1, 1), (2, 2);
-- @target
ALTER TABLE alias ALTER name TYPE text COLLATE caseless;
ALTER TABLE shelf ADD half int GENERATED ALWAYS AS (width / 2) STORED;
ALTER TABLE loan ADD FOREIGN KEY (book) REFERENCES book, ADD daily int;
CREATE FUNCTION share() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  BEGIN NEW.daily := 60 / NEW.days; EXCEPTION WHEN division_by_zero THEN NEW.daily := 60; END;
  RETURN NEW;
END $$;
CREATE TRIGGER share BEFORE INSERT OR UPDATE OF days ON loan FOR EACH ROW EXECUTE FUNCTION share();
ALTER TABLE loan ENABLE ALWAYS TRIGGER share;
-- @changes
BEGIN;
UPDATE login SET name = 'ANN' WHERE name = 'ann';
UPDATE login SET visits = 2 WHERE name = 'ann';
DELETE FROM login WHERE name = 'bo';
INSERT INTO login VALUES ('Bo', 3);
UPDATE login SET name = U&'rene\0301' WHERE name = U&'ren\00E9';
UPDATE alias SET name = 'ANN' WHERE name = 'ann';
DELETE FROM alias WHERE name = 'bo';
INSERT INTO alias VALUES ('Bo', 3);
COMMIT;
BEGIN;
INSERT INTO book VALUES (3, 2);
TRUNCATE shelf, loan RESTART IDENTITY CASCADE;
INSERT INTO shelf (width) VALUES (30);
INSERT INTO book VALUES (1, 1);
COMMIT;
UPDATE shelf SET width = 40;
-- there is no book 9
INSERT INTO loan VALUES (1, 0), (9, 6);
UPDATE loan SET days = 30 WHERE book = 9;
-- @check
SELECT * FROM login ORDER BY name;
SELECT * FROM alias ORDER BY name COLLATE "C";
SELECT id, width, area, coalesce((to_jsonb(s) ->> 'half')::int, width / 2) FROM shelf s;
SELECT * FROM book;
SELECT book, days, coalesce(to_jsonb(l) -> 'daily', to_jsonb(60 / greatest(days, 1))) FROM loan l ORDER BY 1;
