-- The materialized views, each after those that it reads, with whether it can be refreshed while it is read.
WITH RECURSIVE reads (own, id, depth) AS (
    SELECT oid, oid, 0 FROM pg_class WHERE relkind = 'm'
    UNION SELECT own, refobjid, depth + 1 FROM reads JOIN pg_rewrite r ON ev_class = id
        JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, 'pg_class'::regclass) AND refobjid <> id
    WHERE depth < 100)
SELECT coalesce(json_agg(json_build_array(own::int8, relispopulated AND EXISTS (
    SELECT FROM pg_index WHERE indrelid = own AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL)
) ORDER BY depth, own), '[]')::text
FROM (SELECT own, max(depth) FROM reads GROUP BY own) AS ordered (own, depth) JOIN pg_class c ON c.oid = own
