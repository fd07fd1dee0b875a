-- For each table in $1, its valid indexes over plain columns that cover every row.
SELECT coalesce(json_object_agg(c.oid, (
    SELECT coalesce(json_agg(json_build_object(
        'columns', ARRAY(
            SELECT attname FROM unnest(i.indkey::int2[]) WITH ORDINALITY AS part (number, place)
            JOIN pg_attribute ON attrelid = c.oid AND attnum = number WHERE place <= i.indnkeyatts ORDER BY place),
        'method', amname,
        'unique', i.indisunique AND i.indimmediate,
        'identifies', identifies
    ) ORDER BY identifies DESC, i.indisprimary DESC, i.indexrelid), '[]')
    FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid JOIN pg_am am ON am.oid = x.relam,
        LATERAL (SELECT i.indimmediate AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END) AS own (identifies)
    WHERE i.indrelid = c.oid AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL AND NOT i.indisexclusion
        AND NOT EXISTS (SELECT FROM pg_opclass WHERE oid = ANY (i.indclass::oid[]) AND NOT opcdefault)
)), '{}')::text
FROM pg_class c WHERE c.oid = ANY ($1::oid[])
