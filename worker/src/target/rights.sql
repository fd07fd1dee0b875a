-- For each name in $1: what is there, and what the role may do with it and its schema.
SELECT coalesce(json_agg(json_build_object(
  'kind', c.relkind,
  'schema_usable', coalesce(has_schema_privilege(n.oid, 'USAGE'), true),
  'schema_exists', n.oid IS NOT NULL,
  'may_create', coalesce(has_schema_privilege(n.oid, 'CREATE'), has_database_privilege(current_database(), 'CREATE')),
  'may_write', coalesce((
    SELECT bool_and(has_table_privilege(c.oid, privilege)) FROM unnest(
      CASE c.relkind WHEN 'S' THEN '{SELECT,UPDATE}' ELSE '{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}' END::text[]) AS privilege), false),
  'unlogged', coalesce(c.relpersistence = 'u' AND c.relkind = 'r', false),
  'bypasses', (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user),
  'filtered', coalesce(c.relrowsecurity AND row_security_active(c.oid), false)
) ORDER BY place), '[]')::text
FROM json_array_elements($1::json) WITH ORDINALITY AS given (wanted, place)
LEFT JOIN pg_namespace n ON nspname = (wanted ->> 'schema')::name
LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = (wanted ->> 'name')::name
