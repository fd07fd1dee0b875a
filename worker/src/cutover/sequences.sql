-- Each sequence that numbers a column of one of link $1's tables, with a statement that moves it past that column's values.
WITH tables (id) AS (
    SELECT target::oid FROM syncline.target_tables WHERE link = $1
    UNION SELECT relid::oid FROM syncline.target_tables, pg_partition_ancestors(target) WHERE link = $1),
numbered (sequence, id, number) AS (
    SELECT objid, refobjid, refobjsubid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
    UNION SELECT refobjid, adrelid, adnum FROM pg_depend JOIN pg_attrdef d ON (d.tableoid, d.oid) = (classid, objid) WHERE refclassid = 'pg_class'::regclass)
SELECT coalesce(json_agg(json_build_array(json_build_object('schema', nspname, 'name', relname), format(
    'SELECT setval(%1$s, furthest) FROM (SELECT %2$s(%3$I)::int8 FROM %4$s WHERE %3$I BETWEEN %5$s AND %6$s) AS taken (furthest)
     WHERE coalesce((furthest::numeric - pg_sequence_last_value(%1$s)) * %7$s > 0, furthest IS NOT NULL);',
    seqrelid, CASE WHEN seqincrement > 0 THEN 'max' ELSE 'min' END, attname, id::regclass, seqmin, seqmax, seqincrement))), '[]')::text
FROM tables JOIN numbered USING (id) JOIN pg_sequence ON seqrelid = sequence
JOIN pg_class c ON c.oid = seqrelid JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_attribute ON (attrelid, attnum) = (id, number) JOIN pg_type t ON t.oid = atttypid
WHERE NOT seqcycle AND coalesce(nullif(typbasetype, 0), atttypid) = ANY ('{int2,int4,int8,numeric}'::regtype[])
