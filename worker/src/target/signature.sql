-- Changes whenever the columns, indexes, triggers or rules of table c do.
(SELECT concat(count(*), ' ', sum(hashint8(version::text::int8))) FROM (
  SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
  UNION ALL SELECT xmin FROM pg_index WHERE indrelid = c.oid
  UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid = c.oid
  UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class = c.oid) AS parts (version))
