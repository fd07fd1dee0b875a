-- Changes whenever a user's table, its parts or an object that the stream describes does, or a publication's list.
WITH relations AS (SELECT oid, xmin, relkind FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't' AND relkind <> 't')
SELECT concat_ws(' ', count(*), sum(hashint8(version::text::int8))) FROM (
    SELECT xmin FROM relations
    UNION ALL SELECT a.xmin FROM pg_attribute a JOIN relations r ON r.oid = attrelid WHERE attnum > 0 AND relkind IN ('r', 'p', 'c')
    UNION ALL SELECT xmin FROM pg_namespace WHERE nspname !~ '^pg_'
    UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = 0 OR conrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND typtype IN ('e', 'd')
    UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_enum
    UNION ALL SELECT xmin FROM pg_trigger
    UNION ALL SELECT xmin FROM pg_policy
    UNION ALL SELECT xmin FROM pg_inherits
    UNION ALL SELECT xmin FROM pg_publication_rel
) AS catalog (version)
