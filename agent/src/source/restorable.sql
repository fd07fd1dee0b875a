-- Each table that was given FULL and that no publication needs any more, with statements that undo that.
SELECT coalesce(json_agg(json_build_array(c.oid::regclass, format('DELETE FROM syncline.identities WHERE id = %s;', id::oid) || CASE WHEN c.relreplident = 'f' THEN
  format('ALTER TABLE ONLY %s REPLICA IDENTITY %s', id::regclass, CASE
    WHEN identity = 'n' THEN 'NOTHING'
    WHEN to_regclass(c.relnamespace::regnamespace || '.' || quote_ident(index)) IS NOT NULL THEN format('USING INDEX %I', index)
    ELSE 'DEFAULT' END) ELSE '' END)), '[]')::text
FROM syncline.identities LEFT JOIN pg_class c ON c.oid = id
WHERE id NOT IN (SELECT format('%I.%I', schemaname, tablename)::regclass FROM pg_publication_tables
                 WHERE has_schema_privilege(schemaname, 'USAGE'))
