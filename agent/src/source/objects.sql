-- The users' objects that the stream describes, apart from tables. A signature changes whenever its object does.
CREATE VIEW syncline.objects (class, id, kind, namespace, name, signature) AS
SELECT class::oid, id, kind, namespace, name, concat_ws(' ', version, namespace::regnamespace) FROM (
    SELECT 'pg_namespace'::regclass, oid, 'schema', oid, nspname, '' FROM pg_namespace
    UNION ALL SELECT 'pg_extension'::regclass, oid, 'extension', extnamespace, extname, extversion FROM pg_extension
    UNION ALL SELECT 'pg_collation'::regclass, oid, 'collation', collnamespace, collname, collname::text FROM pg_collation
    UNION ALL SELECT 'pg_proc'::regclass, oid, 'routine', pronamespace, proname, concat(xmin, ctid) FROM pg_proc WHERE prokind <> 'a'
    UNION ALL
    SELECT 'pg_type'::regclass, t.oid, CASE typtype WHEN 'e' THEN 'enum' WHEN 'd' THEN 'domain' WHEN 'r' THEN 'range' ELSE 'composite' END,
           typnamespace, typname, md5(concat(t.xmin, t.ctid, ARRAY(
               SELECT concat(xmin, ctid) FROM pg_enum WHERE enumtypid = t.oid
               UNION ALL SELECT concat(xmin, ctid) FROM pg_constraint WHERE contypid = t.oid
               UNION ALL SELECT concat(xmin, ctid) FROM pg_attribute WHERE attrelid = typrelid ORDER BY 1)))
    FROM pg_type t WHERE typtype IN ('e', 'd', 'r') OR typtype = 'c' AND (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c'
    UNION ALL
    SELECT 'pg_class'::regclass, c.oid, CASE relkind WHEN 'S' THEN 'sequence' WHEN 'v' THEN 'view' ELSE 'materialized_view' END,
           relnamespace, relname, concat(c.xmin, c.ctid,
               (SELECT concat(xmin, ctid) FROM pg_sequence WHERE seqrelid = c.oid),
               ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND relkind <> 'S'),
               (SELECT concat(xmin, ctid) FROM pg_rewrite WHERE ev_class = c.oid AND rulename = '_RETURN'))
    FROM pg_class c WHERE relkind IN ('S', 'v', 'm')
) AS catalogs (class, id, kind, namespace, name, version)
WHERE id >= 16384
  AND (kind = 'extension' OR (SELECT nspname FROM pg_namespace WHERE oid = namespace) !~ '^(pg_.*|information_schema|syncline)$')
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND (deptype = 'e' OR deptype = 'i' AND kind = 'routine'));

CREATE FUNCTION syncline.describe_object(object syncline.objects) RETURNS jsonb LANGUAGE plpgsql {pinned} AS $$
DECLARE
    identity text := (pg_identify_object(object.class, object.id, 0)).identity;
    schema_name name := (SELECT nspname FROM pg_namespace WHERE oid = object.namespace);
    creation text;
    members jsonb;
    held "char";
BEGIN
    CASE object.kind
    WHEN 'schema' THEN
        creation := 'CREATE SCHEMA ' || identity;
        schema_name := NULL;
    WHEN 'extension' THEN
        creation := format('CREATE EXTENSION %s SCHEMA %I CASCADE', identity, schema_name);
        members := jsonb_build_array(jsonb_build_object('id', 0, 'name', '',
            'addition', (SELECT format('UPDATE TO %L', extversion) FROM pg_extension WHERE oid = object.id)));
    WHEN 'collation' THEN
        SELECT format('CREATE COLLATION %s (PROVIDER = %s, DETERMINISTIC = %s, %s)', identity,
                   CASE collprovider WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END, collisdeterministic::text,
                   CASE collprovider WHEN 'c' THEN format('LC_COLLATE = %L, LC_CTYPE = %L', collcollate, collctype)
                   ELSE concat(format('LOCALE = %L', coalesce(to_jsonb(l) ->> 'colllocale', to_jsonb(l) ->> 'colliculocale')),
                               ', RULES = ' || quote_literal(to_jsonb(l) ->> 'collicurules')) END)
        INTO creation FROM pg_collation l WHERE oid = object.id;
    WHEN 'routine' THEN
        creation := pg_get_functiondef(object.id);
    WHEN 'enum' THEN
        SELECT format('CREATE TYPE %s AS ENUM (%s)', identity, string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder)),
               jsonb_agg(jsonb_build_object('id', oid::int8, 'name', enumlabel) ORDER BY enumsortorder)
        INTO creation, members FROM pg_enum WHERE enumtypid = object.id;
    WHEN 'composite' THEN
        SELECT format('CREATE TYPE %s AS (%s)', identity, string_agg(declaration, ', ' ORDER BY attnum)),
               jsonb_agg(jsonb_build_object('id', attnum, 'name', attname,
                   'addition', 'ADD ATTRIBUTE ' || declaration, 'removal', format('DROP ATTRIBUTE %I', attname)) ORDER BY attnum)
        INTO creation, members
        FROM pg_attribute, concat('"', replace(attname, '"', '""'), '" ', format_type(atttypid, atttypmod), ' COLLATE ' || nullif(attcollation, 0)::regcollation) AS declaration
        WHERE attrelid = (SELECT typrelid FROM pg_type WHERE oid = object.id) AND NOT attisdropped;
    WHEN 'range' THEN
        SELECT format('CREATE TYPE %s AS RANGE (%s)', identity, concat('SUBTYPE = ', rngsubtype::regtype, ', MULTIRANGE_TYPE_NAME = ', rngmultitypid::regtype,
                   ', COLLATION = ' || nullif(rngcollation, 0)::regcollation, ', SUBTYPE_DIFF = ' || nullif(rngsubdiff, 0)::regproc))
        INTO creation FROM pg_range WHERE rngtypid = object.id;
    WHEN 'domain' THEN
        SELECT concat('CREATE DOMAIN ', identity, ' AS ', format_type(typbasetype, typtypmod), ' COLLATE ' || nullif(typcollation, 0)::regcollation, ';', statements), listed
        INTO creation, members
        FROM pg_type t, LATERAL (
            SELECT string_agg(format('ALTER DOMAIN %s %s;', identity, addition), '' ORDER BY id), jsonb_agg(to_jsonb(member) ORDER BY id) FROM (
                SELECT 0::int8, '', 'SET DEFAULT ' || pg_get_expr(typdefaultbin, 0), 'DROP DEFAULT' WHERE typdefaultbin IS NOT NULL
                UNION ALL SELECT 1, '', 'SET NOT NULL', 'DROP NOT NULL' WHERE typnotnull
                UNION ALL SELECT oid::int8, conname, format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)), format('DROP CONSTRAINT IF EXISTS %I', conname)
                FROM pg_constraint WHERE contypid = t.oid AND contype = 'c') AS member (id, name, addition, removal)) AS own (statements, listed)
        WHERE t.oid = object.id;
    WHEN 'sequence' THEN
        held := (SELECT deptype FROM pg_depend WHERE (classid, objid, refclassid) = (object.class, object.id, object.class) AND deptype IN ('a', 'i'));
        SELECT CASE WHEN held IS DISTINCT FROM 'i' THEN format('CREATE SEQUENCE %s %s', identity, options) END,
               jsonb_build_array(jsonb_build_object('id', 0, 'name', '', 'addition', options))
        INTO creation, members
        FROM pg_sequence, format('AS %s %s', seqtypid::regtype, {sequence_options}) AS options WHERE seqrelid = object.id;
    ELSE
        SELECT format(CASE relkind WHEN 'v' THEN 'CREATE OR REPLACE VIEW %s %s AS %s' ELSE 'CREATE MATERIALIZED VIEW %s %s AS %s WITH NO DATA' END, identity,
                   'WITH (' || array_to_string(reloptions, ', ') || ')', rtrim(pg_get_viewdef(oid), ';'))
        INTO creation FROM pg_class WHERE oid = object.id;
    END CASE;
    RETURN jsonb_build_object('kind', object.kind, 'identity', identity, 'schema', schema_name, 'name', object.name,
        'creation', creation, 'owned', held IS NOT NULL, 'members', coalesce(members, '[]'));
END $$;

-- What a table depends on, apart from other tables, in the order in which to make it.
CREATE FUNCTION syncline.supports(table_id oid) RETURNS SETOF syncline.objects LANGUAGE plpgsql {pinned} AS $$
DECLARE
    needed record;
BEGIN
    FOR needed IN
        WITH RECURSIVE needs (class, id, depth) AS (
            SELECT 'pg_class'::regclass::oid, table_id, 0
            UNION SELECT classid, objid, 0 FROM pg_depend
            WHERE (refclassid, refobjid) = ('pg_class'::regclass, table_id) AND deptype IN ('a', 'i') AND classid <> 'pg_type'::regclass
              AND (classid <> 'pg_class'::regclass OR (SELECT relkind FROM pg_class WHERE oid = objid) IN ('i', 'I'))
            UNION SELECT next.class, next.id, depth + 1 FROM needs, LATERAL (
                SELECT refclassid, refobjid FROM pg_depend
                WHERE (classid, objid) = (needs.class, needs.id) AND refobjid >= 16384 AND refclassid <> 'pg_constraint'::regclass
                  AND (refclassid <> 'pg_class'::regclass OR (SELECT relkind FROM pg_class WHERE oid = refobjid) = 'S')
                  AND (deptype <> 'i' OR classid <> 'pg_class'::regclass)
                -- A domain's constraints, and a composite type's attributes.
                UNION ALL SELECT classid, objid FROM pg_depend
                WHERE needs.class = 'pg_type'::regclass AND (refclassid, refobjid) = (needs.class, needs.id)
                  AND (classid = 'pg_constraint'::regclass AND deptype = 'a' OR classid = 'pg_class'::regclass AND deptype = 'i')
            ) AS next (class, id)
            WHERE depth < 24)
        SELECT class, id FROM needs WHERE depth > 0 GROUP BY class, id ORDER BY max(depth) DESC, id
    LOOP
        RETURN QUERY SELECT * FROM syncline.objects WHERE (class, id) = (needed.class, needed.id);
    END LOOP;
END $$;
