WITH objects (class, id, word, namespace, name, kind, owner, privileges, populated) AS (
    SELECT tableoid, oid, 'SCHEMA', oid, nspname, NULL::"char", nspowner, coalesce(nspacl, acldefault('n', nspowner)), false FROM pg_namespace
    UNION ALL
    SELECT tableoid, oid, CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, relnamespace, relname, relkind, relowner,
        coalesce(relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner)), relkind = 'm' AND relispopulated
    FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S')
    UNION ALL
    SELECT tableoid, oid, 'ROUTINE', pronamespace, proname, NULL, proowner, coalesce(proacl, acldefault('f', proowner)), false FROM pg_proc
    UNION ALL
    SELECT tableoid, oid, 'TYPE', typnamespace, typname, NULL, typowner, coalesce(typacl, acldefault('T', typowner)), false FROM pg_type
    WHERE typtype IN ('e', 'd', 'r') OR (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c')
SELECT coalesce(json_agg(json_build_object(
    'word', word,
    'identity', identity,
    'name', json_build_object('schema', nspname, 'name', name),
    'relation', CASE WHEN kind IS NOT NULL THEN json_build_array(id::int8, kind) END,
    'owner', pg_get_userbyid(owner),
    'grants', coalesce(grants, '[]'),
  'populated', populated
) ORDER BY word <> 'SCHEMA', word = 'SEQUENCE', id), '[]')::text
FROM objects JOIN pg_namespace n ON n.oid = namespace,
LATERAL (SELECT (pg_identify_object(class, id, 0)).identity) AS named,
LATERAL (
    SELECT json_agg(json_build_object('role', pg_get_userbyid(nullif(grantee, 0)), 'privileges', rights, 'grantable', is_grantable)
                  ORDER BY grantee::regrole::text, is_grantable, rights)
  FROM (
        SELECT grantee, is_grantable, string_agg(privilege, ', ' ORDER BY privilege) FROM (
            SELECT grantee, is_grantable, privilege_type FROM aclexplode(privileges)
            UNION SELECT grantee, is_grantable, format('%s (%I)', privilege_type, attname)
            FROM pg_attribute, aclexplode(attacl) WHERE kind IS NOT NULL AND attrelid = id AND NOT attisdropped
        ) AS single (grantee, is_grantable, privilege) GROUP BY grantee, is_grantable, privilege = 'MAINTAIN'
    ) AS given (grantee, is_grantable, rights)
) AS granted (grants)
WHERE nspname !~ '^(pg_.*|information_schema|syncline)$'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND (deptype = 'e' OR deptype = 'i' AND word = 'ROUTINE'))
