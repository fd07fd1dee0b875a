-- The types in $1, with those that they are domains or arrays of.
WITH RECURSIVE wanted (id) AS (
  SELECT pg_catalog.unnest($1::pg_catalog.oid[])
  UNION
  SELECT next FROM wanted JOIN pg_catalog.pg_type t ON t.oid = id, LATERAL (VALUES (t.typbasetype), (t.typelem)) v (next)
)
SELECT coalesce(pg_catalog.json_object_agg(t.oid, pg_catalog.json_build_object(
  'sql', pg_catalog.format('%I.%I', n.nspname, t.typname),
  'kind', t.typtype,
  'domain_of', nullif(t.typbasetype, 0)::pg_catalog.int8,
  'array_of', CASE WHEN t.typinput = 'pg_catalog.array_in'::pg_catalog.regproc THEN t.typelem::pg_catalog.int8 END,
  'array', nullif(t.typarray, 0)::pg_catalog.int8,
  -- The reg* types are object ids in binary, and those differ between servers. An empty tsquery can be sent
  -- in binary, but not received.
  'portable', t.oid < 10000 AND t.typsend <> 0 AND t.typreceive <> 0 AND t.typtype IN ('b', 'r', 'm')
    AND t.typname::pg_catalog.text !~ '^(reg|pg_(?!lsn|snapshot)|tsquery|oidvector|int2vector)'
)), '{}')::pg_catalog.text
FROM wanted JOIN pg_catalog.pg_type t ON t.oid = id JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
