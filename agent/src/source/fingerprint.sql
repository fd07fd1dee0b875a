-- Changes whenever a user's table, column, index, sequence or schema does, or a publication's list.
WITH relations AS (SELECT oid, xmin, relkind FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' AND relkind <> 't')
SELECT concat_ws(' ', count(*), sum(hashint8(version::text::int8))) FROM (
  SELECT xmin FROM relations
  UNION ALL SELECT a.xmin FROM pg_attribute a JOIN relations r ON r.oid = attrelid WHERE attnum > 0 AND relkind = 'r'
  UNION ALL SELECT xmin FROM pg_namespace WHERE nspname !~ '^pg_'
  UNION ALL SELECT xmin FROM pg_inherits
  UNION ALL SELECT xmin FROM pg_publication_rel
) AS catalog (version)
