-- For each table in $1 with checks that are NOT VALID, and that old rows may therefore fail: statements that lift them, and
-- statements that put them back.
WITH RECURSIVE above (own, id) AS (
    SELECT id, id FROM unnest($1::oid[]) AS id
    UNION SELECT own, inhparent FROM above JOIN pg_inherits ON inhrelid = id)
SELECT coalesce(json_object_agg(own, json_build_array(lifting, restoring)), '{}')::text FROM (
    SELECT own, string_agg(format('ALTER TABLE %s DROP CONSTRAINT %I;', conrelid::regclass, conname), '' ORDER BY conrelid),
           string_agg(format('ALTER TABLE %s ADD CONSTRAINT %I %s;', conrelid::regclass, conname, pg_get_constraintdef(k.oid)), '')
    FROM above JOIN pg_constraint k ON conrelid = id WHERE contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0 GROUP BY own
) AS tables (own, lifting, restoring)
