-- What import must know of each table in $1, beyond its columns.
SELECT coalesce(json_object_agg(c.oid, json_build_object(
  'signature', {signature},
  'keys', (
    SELECT coalesce(json_agg((
      SELECT json_agg(json_build_object('number', number, 'operators', (
        SELECT json_object_agg(amopstrategy, format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname))
        FROM pg_opclass
        JOIN pg_am am ON am.oid = opcmethod AND amname = 'btree'
        JOIN pg_amop ON amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
        JOIN pg_operator o ON o.oid = amopopr
        WHERE pg_opclass.oid = class)) ORDER BY place)
      FROM unnest(i.indkey::int2[], i.indclass::oid[]) WITH ORDINALITY AS part (number, class, place)
      WHERE place <= i.indnkeyatts
    ) ORDER BY i.indisprimary DESC, i.indnkeyatts, i.indexrelid), '[]')
    FROM pg_index i
    WHERE i.indrelid = c.oid AND i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL),
  'indexed', (SELECT coalesce(json_agg(indkey[0]), '[]') FROM pg_index JOIN pg_class x ON x.oid = indexrelid
    WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL AND x.relam = (SELECT oid FROM pg_am WHERE amname = 'btree')),
  'row_type', (SELECT json_build_array(t.oid::int8, typarray::int8) FROM pg_type t WHERE t.oid = c.reltype),
  'reacts', EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (family) AND tgenabled IN ('R', 'A'))
    OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('R', 'A')),
  -- Rows with different values of its one key never compete.
  'splittable', (SELECT count(*) FROM pg_index WHERE indrelid = ANY (family) AND (indisunique OR indisexclusion)) = cardinality(family)
    AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisexclusion)
    AND NOT EXISTS (SELECT FROM pg_attribute JOIN pg_collation l ON l.oid = attcollation WHERE attrelid = c.oid AND NOT collisdeterministic),
  'family', family::int8[],
  'relatives', family::int8[] || CASE WHEN c.relispartition THEN ARRAY(SELECT relid::oid::int8 FROM pg_partition_ancestors(c.oid)) END,
  'referrers', (SELECT coalesce(json_agg(conrelid::int8), '[]') FROM pg_constraint WHERE confrelid = ANY (family) AND contype = 'f')
)), '{}')::text
FROM pg_class c, LATERAL (
  SELECT CASE WHEN c.relkind = 'p' THEN ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)) ELSE ARRAY[c.oid] END
) AS tree (family)
WHERE c.oid = ANY ($1::oid[])
