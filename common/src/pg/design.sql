-- The design of table c. Rendering an expression may wait for a lock on it.
json_build_object(
    'unlogged', c.relpersistence <> 'p',
    'width', c.relnatts,
    'columns', (
        SELECT coalesce(json_agg(json_strip_nulls(json_build_object(
            'number', a.attnum,
            -- A default names no column, and rendering it without its table is much faster if that is wide.
            'expression', (SELECT pg_get_expr(adbin, CASE WHEN a.attgenerated = '' THEN 0 ELSE adrelid END) FROM pg_attrdef WHERE adrelid = c.oid AND adnum = a.attnum),
            'identity', CASE WHEN a.attidentity <> '' THEN (
                SELECT format('SEQUENCE NAME %s %s', seqrelid::regclass, {sequence_options})
                FROM pg_depend JOIN pg_sequence ON seqrelid = objid
                WHERE (refclassid, refobjid, refobjsubid, classid, deptype) = ('pg_class'::regclass, c.oid, a.attnum, 'pg_class'::regclass, 'i')) END,
            -- Only partitions keep it.
            'backfill', (SELECT array_to_string(attmissingval, '') FROM pg_attribute WHERE attrelid = stored.id AND attname = a.attname AND atthasmissing)
        )) ORDER BY a.attnum), '[]')
        FROM pg_attribute a, (
            WITH RECURSIVE below (id, kind) AS (
                SELECT c.oid, c.relkind
                UNION ALL SELECT inhrelid, (SELECT relkind FROM pg_class WHERE oid = inhrelid) FROM below JOIN pg_inherits ON inhparent = id WHERE kind = 'p')
            SELECT (SELECT id FROM below WHERE kind = 'r' LIMIT 1) OFFSET 0) AS stored (id)
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
    'partition_key', CASE WHEN c.relkind = 'p' THEN pg_get_partkeydef(c.oid) END,
    CASE WHEN c.relispartition THEN 'partition_of' ELSE 'inherits' END, (
        SELECT CASE WHEN c.relispartition THEN parents -> 0 ELSE coalesce(parents, '[]') END FROM (
            SELECT json_agg(json_build_object(
                'id', p.oid::int8,
                'name', json_build_object('schema', (SELECT nspname FROM pg_namespace WHERE oid = p.relnamespace), 'name', p.relname),
                'bound', pg_get_expr(c.relpartbound, 0)) ORDER BY inhseqno)
            FROM pg_inherits JOIN pg_class p ON p.oid = inhparent WHERE inhrelid = c.oid) AS above (parents)),
    'parts', (
        SELECT coalesce(json_agg(json_build_object('kind', kind, 'id', id::int8, 'name', name, 'definition', definition, 'inherited', inherited)
            ORDER BY id, kind), '[]')
        FROM (
            SELECT CASE contype WHEN 'f' THEN 'foreign_key' ELSE 'constraint' END, k.oid, conname, pg_get_constraintdef(k.oid), NOT conislocal OR conparentid <> 0
            FROM pg_constraint k
            WHERE conrelid = c.oid AND contype IN ('p', 'u', 'x', 'c', 'f')
              AND (SELECT conrelid FROM pg_constraint WHERE oid = k.conparentid) IS DISTINCT FROM c.oid
            UNION ALL
            SELECT CASE WHEN indisunique THEN 'unique_index' ELSE 'index' END, x.oid, x.relname,
                   substr(pg_get_indexdef(x.oid), 1 + length(format('CREATE %sINDEX %I ON %s%s ',
                       CASE WHEN indisunique THEN 'UNIQUE ' END, x.relname, CASE WHEN x.relkind = 'I' THEN 'ONLY ' END, c.oid::regclass))),
                   x.relispartition
            FROM pg_index JOIN pg_class x ON x.oid = indexrelid
            WHERE indrelid = c.oid AND indisvalid
              AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND conindid = x.oid AND contype IN ('p', 'u', 'x'))
            UNION ALL
            SELECT 'trigger', oid, tgname,
                   pg_get_triggerdef(oid) || CASE WHEN tgenabled = 'D' THEN format('; ALTER TABLE %s DISABLE TRIGGER %I', c.oid::regclass, tgname) ELSE '' END,
                   tgparentid <> 0
            FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal AND NOT starts_with(tgname, 'syncline_fence_')
            UNION ALL
            SELECT 'policy', oid, polname, concat(
                       format('CREATE POLICY %I ON %s AS ', polname, c.oid::regclass), CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
                       ' FOR ', CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
                       ' TO ', (SELECT string_agg(CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END, ', ') FROM unnest(polroles) AS role),
                       ' USING (' || pg_get_expr(polqual, c.oid) || ')', ' WITH CHECK (' || pg_get_expr(polwithcheck, c.oid) || ')'), false
            FROM pg_policy WHERE polrelid = c.oid
            UNION ALL SELECT 'row_security', 0, 'row security', '', false WHERE c.relrowsecurity
            UNION ALL SELECT 'forced_row_security', 0, 'forced row security', '', false WHERE c.relforcerowsecurity
            UNION ALL
            SELECT 'ownership', s.oid, s.relname, format('ALTER SEQUENCE %s OWNED BY %s.%I', s.oid::regclass, c.oid::regclass, attname), false
            FROM pg_depend JOIN pg_class s ON s.oid = objid AND s.relkind = 'S' JOIN pg_attribute ON attrelid = c.oid AND attnum = refobjsubid
            WHERE (refclassid, refobjid, classid, deptype) = ('pg_class'::regclass, c.oid, 'pg_class'::regclass, 'a')
        ) AS parts (kind, id, name, definition, inherited)
        WHERE definition IS NOT NULL))
