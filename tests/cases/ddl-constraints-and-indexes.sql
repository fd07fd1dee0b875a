-- Keys, checks, indexes and defaults end as they are on the source, also where a table waits for a copy meanwhile.
-- @schema
CREATE TABLE owner (id int PRIMARY KEY, code text);
CREATE TABLE pet (id int PRIMARY KEY, owner int REFERENCES owner, age text DEFAULT 'none');
CREATE TABLE log (day int NOT NULL, v text) PARTITION BY LIST (day);
CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1);
CREATE TABLE log_rest PARTITION OF log DEFAULT;
CREATE TABLE scratch (id int PRIMARY KEY);
-- @source
INSERT INTO owner VALUES (1, 'a'), (2, 'a');
INSERT INTO pet VALUES (1, 1, 'two'), (2, 2, 'three');
INSERT INTO log VALUES (1, 'x'), (2, 'y');
-- @changes
ALTER TABLE owner ALTER code TYPE text USING code || id;
INSERT INTO owner VALUES (3, 'c');
ALTER TABLE owner ADD UNIQUE (code), ALTER code SET NOT NULL;
INSERT INTO pet VALUES (3, 3);
ALTER TABLE pet ALTER owner TYPE bigint;
ALTER TABLE pet ALTER age DROP DEFAULT, ALTER age TYPE int USING length(age), ALTER age SET DEFAULT 0;
ALTER TABLE pet ADD CONSTRAINT young CHECK (age < 4) NOT VALID;
CREATE INDEX CONCURRENTLY by_age ON pet (age DESC) WHERE age > 0;
ALTER INDEX by_age RENAME TO "By age";
ALTER TABLE pet RENAME age TO years;
ALTER TABLE pet RENAME CONSTRAINT young TO youthful;
CREATE TABLE visit (owner int REFERENCES owner ON DELETE CASCADE, n serial);
INSERT INTO visit VALUES (3);
ALTER TABLE visit ADD CONSTRAINT positive CHECK (n > 0) NOT VALID;
ALTER TABLE visit VALIDATE CONSTRAINT positive;
CREATE INDEX gone ON visit (n);
DROP INDEX gone;
ALTER TABLE log ADD at timestamptz NOT NULL DEFAULT now(), ADD PRIMARY KEY (day, v);
CREATE INDEX ON log (at);
ALTER TABLE log ALTER v TYPE int USING ascii(v);
DELETE FROM log WHERE day = 2;
CREATE TABLE log_2 PARTITION OF log FOR VALUES IN (2);
ALTER TABLE log RENAME TO journal;
INSERT INTO journal VALUES (2, 7);
CREATE TABLE tree (a int, b int) PARTITION BY HASH (a);
CREATE TABLE tree_0 PARTITION OF tree FOR VALUES WITH (MODULUS 1, REMAINDER 0);
INSERT INTO tree VALUES (1, 2);
DROP TABLE tree;
ALTER TABLE scratch SET UNLOGGED;
INSERT INTO scratch VALUES (1);
ALTER TABLE scratch ADD v int;
ALTER TABLE scratch SET LOGGED;
INSERT INTO scratch VALUES (2, 2);
-- @check
TABLE owner ORDER BY 1;
TABLE pet ORDER BY 1;
TABLE visit;
TABLE journal ORDER BY 1;
TABLE scratch ORDER BY 1;
SELECT to_regclass('tree'), pg_get_serial_sequence('visit', 'n');
SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = 'public'::regnamespace AND contype <> 'n' ORDER BY 1, 2;
SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1;
SELECT table_name, column_name, data_type, is_nullable, column_default FROM information_schema.columns WHERE table_schema = 'public' ORDER BY 1, 2;
