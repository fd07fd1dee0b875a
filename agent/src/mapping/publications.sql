-- A publication under which updates of table $1 would fail, were its replica identity FULL.
WITH lineage (id) AS (SELECT $1::oid UNION SELECT relid FROM pg_partition_ancestors($1::oid))
SELECT min(pubname::text) FROM pg_publication p
WHERE (pubupdate OR pubdelete) AND (
    EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid IN (TABLE lineage) AND prattrs IS NOT NULL)
    OR to_jsonb(p) ->> 'pubgencols' <> 's'
       AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1::oid AND attgenerated = 's' AND NOT attisdropped)
       AND EXISTS (SELECT FROM pg_get_publication_tables(pubname::text) WHERE relid IN (TABLE lineage)))
