-- Describes the tables in $1. Apart from their designs, that takes no lock on them.
SELECT coalesce(json_agg(json_build_object(
  'id', c.oid::int8,
  'name', json_build_object('schema', n.nspname, 'name', c.relname),
  'partitioned', c.relkind = 'p',
  'ancestry', (
    WITH RECURSIVE above (id, version) AS (
      SELECT inhparent, xmin::text FROM pg_inherits WHERE inhrelid = c.oid
      UNION SELECT inhparent, i.xmin::text FROM above JOIN pg_inherits i ON inhrelid = id)
    SELECT coalesce(string_agg(id || ':' || version, ' ' ORDER BY id), '') FROM above),
  'forces_row_security', c.relrowsecurity AND c.relforcerowsecurity,
  'file', c.relfilenode::int8,
  'design', {design},

  'toast', nullif(c.reltoastrelid, 0)::int8,
  'columns', (
    SELECT coalesce(json_agg(json_build_object(
      'name', a.attname,
      'number', a.attnum,
      'type_id', a.atttypid::int8,
      'modifier', a.atttypmod,
      'declared', format_type(a.atttypid, a.atttypmod),
                  'unbounded', format_type(a.atttypid, -1),
            'collation', CASE WHEN a.attcollation <> t.typcollation THEN a.attcollation::regcollation::text END,
'filled', CASE WHEN a.attgenerated = 's' THEN 'stored' WHEN a.attgenerated = 'v' THEN 'virtual'
                     WHEN a.attidentity = 'a' THEN 'identity'
                     WHEN a.atthasdef OR a.attidentity = 'd' OR t.typdefault IS NOT NULL THEN 'default' ELSE 'plainly' END,
      'not_null', a.attnotnull AND NOT EXISTS (
                SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'n' AND NOT convalidated AND conkey[1] = a.attnum),
      
      'version', a.xmin::text::int8) ORDER BY a.attnum), '[]')
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped)
) ORDER BY c.oid), '[]')::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = ANY ($1::oid[])
