-- Every user relation, with what decides whether a link can carry it. $1 is the link's publication.
SELECT coalesce(json_agg(json_build_object(
  'id', c.oid::int8,
  'name', json_build_object('schema', n.nspname, 'name', c.relname),
  'kind', c.relkind,
  'logged', c.relpersistence = 'p',
  'parent', CASE
    WHEN c.relispartition THEN (SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid)
    WHEN c.relkind = 'S' THEN coalesce(
      (SELECT min(refobjid) FROM pg_depend
       WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = classid AND deptype IN ('a', 'i')),
      (SELECT min(adrelid) FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
       WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass AND refobjid = c.oid))
    END::int8,
  'of_extension', EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'),
  'owner', pg_get_userbyid(c.relowner),
  'owned', pg_has_role(c.relowner, 'USAGE'),
  'reachable', has_schema_privilege(n.oid, 'USAGE'),
  'readable', coalesce(has_table_privilege(c.oid, 'SELECT'), false),
  'filtered', c.relrowsecurity AND row_security_active(c.oid),
  'forces_row_security', c.relforcerowsecurity,
  'identified', {identified},
  'has_primary_key', c.relreplident = 'f' AND {has_primary_key},
  'full', c.relreplident = 'f',
  'virtual_column', (SELECT min(attname::text) FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped),
  'published', EXISTS (
    SELECT FROM pg_publication_rel WHERE prrelid = c.oid AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = $1::name))
) ORDER BY c.oid), '[]')::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'S', 'm', 'v', 'f') AND c.relpersistence <> 't'
  AND n.nspname !~ '^(pg_.*|information_schema|syncline)$'
