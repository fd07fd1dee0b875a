-- Values must mean the same on both sides, whatever the database or the role has set.
-- SQL_ASCII holds bytes of no known meaning, which pass as they are.
SELECT pg_catalog.set_config('client_encoding',
  CASE WHEN pg_catalog.getdatabaseencoding() OPERATOR(pg_catalog.=) 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END, false);
SET DateStyle = 'ISO, YMD';
SET IntervalStyle = postgres;
SET TimeZone = 'UTC';
SET extra_float_digits = 3;
SET bytea_output = hex;
SET lc_monetary = 'C';
SET standard_conforming_strings = on;
SET array_nulls = on;
SET xmloption = content;
SET transform_null_equals = off;
SET client_min_messages = warning;
-- A policy must fail a statement, not hide rows from it.
SET row_security = off;
SET default_transaction_isolation = 'read committed';
SET default_transaction_read_only = off;
SET jit = off;
-- Limits that are meant for applications would end long copies.
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET idle_session_timeout = 0;
SELECT pg_catalog.set_config('transaction_timeout', '0', false)
WHERE pg_catalog.current_setting('transaction_timeout', true) IS NOT NULL;
-- A session whose node has vanished must not hold its locks for hours.
SET tcp_keepalives_idle = 30;
SET tcp_keepalives_interval = 10;
-- Nobody else's functions and operators run in Syncline's statements.
SET search_path = pg_catalog, pg_temp;
