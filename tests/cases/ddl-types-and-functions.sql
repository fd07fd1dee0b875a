-- Types, functions, extensions, sequences and views come, change and go with the tables that use them.
-- @schema
CREATE TYPE mood AS ENUM ('sad', 'ok');
CREATE DOMAIN small AS int CONSTRAINT tiny CHECK (VALUE < 10);
CREATE TYPE pair AS (a int, b text);
CREATE FUNCTION fits(int) RETURNS bool IMMUTABLE LANGUAGE sql RETURN $1 < 5;
CREATE TABLE t (id int PRIMARY KEY CHECK (fits(id)), m mood, s small, p pair, note varchar(5));
CREATE VIEW notes AS SELECT id, note FROM t;
CREATE VIEW first_note AS SELECT * FROM notes WHERE id = 1;
-- @source
INSERT INTO t VALUES (1, 'sad', 1, (1, 'x'), 'one');
-- @changes
ALTER TYPE mood ADD VALUE 'fine' BEFORE 'ok';
ALTER TYPE mood RENAME VALUE 'sad' TO 'low';
INSERT INTO t VALUES (2, 'fine'), (3, 'low');
ALTER DOMAIN small DROP CONSTRAINT tiny;
CREATE OR REPLACE FUNCTION fits(int) RETURNS bool IMMUTABLE LANGUAGE sql RETURN $1 < 500;
ALTER TYPE pair ADD ATTRIBUTE c date;
ALTER TYPE pair RENAME ATTRIBUTE b TO "B b";
INSERT INTO t VALUES (100, 'ok', 100, (2, 'y', '2020-02-29'));
DROP VIEW notes CASCADE;
ALTER TABLE t ALTER note TYPE text;
CREATE VIEW notes AS SELECT note FROM t;
CREATE SCHEMA "Odd ""one";
CREATE EXTENSION citext SCHEMA "Odd ""one";
CREATE SEQUENCE tickets AS int START 50 INCREMENT 5;
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.n := NEW.n + 1; RETURN NEW; END $$;
CREATE TABLE "Odd ""one".u (id bigint GENERATED ALWAYS AS IDENTITY (START 7) PRIMARY KEY, mail "Odd ""one".citext UNIQUE,
    moods mood[] DEFAULT '{ok}', n int DEFAULT nextval('tickets'), name text COLLATE "C", twice int GENERATED ALWAYS AS (n * 2) STORED);
CREATE TRIGGER stamped BEFORE INSERT ON "Odd ""one".u FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE POLICY own ON "Odd ""one".u USING (name = current_user);
ALTER TABLE "Odd ""one".u ENABLE ROW LEVEL SECURITY;
INSERT INTO "Odd ""one".u (mail) VALUES ('A@example.com'), ('b@example.com');
ALTER SCHEMA "Odd ""one" RENAME TO even;
ALTER TYPE mood RENAME TO feeling;
ALTER SEQUENCE tickets INCREMENT 10;
ALTER SEQUENCE tickets RENAME TO stubs;
INSERT INTO even.u (mail) VALUES ('c@example.com');
DROP DOMAIN small CASCADE;
UPDATE t SET note = 'longer than five';
-- @check
SELECT to_jsonb(t) FROM t ORDER BY id;
SELECT * FROM even.u ORDER BY id;
SELECT enum_range(NULL::feeling), to_regtype('small'), to_regclass('first_note'), (SELECT max(to_jsonb(notes)::text) FROM notes), fits(499);
SELECT schemaname, sequencename, data_type, increment_by, last_value FROM pg_sequences ORDER BY 2;
SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal;
SELECT policyname, qual, relrowsecurity FROM pg_policies, pg_class WHERE oid = 'even.u'::regclass;
