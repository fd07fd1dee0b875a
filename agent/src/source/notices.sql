-- Putting schema changes into the stream. The event trigger and the agent's poll both call these, and a change is told
-- in one transaction with the update of its record, under that record's lock. So it is told once, and in order.

CREATE FUNCTION syncline.tell(link_id text, what jsonb) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    place tid;
BEGIN
    INSERT INTO syncline.events (link, event) VALUES (link_id, what) RETURNING ctid INTO place;
    DELETE FROM syncline.events WHERE ctid = place;
END $$;

CREATE FUNCTION syncline.matches(patterns jsonb, schema_name name, own_name name) RETURNS bool LANGUAGE sql IMMUTABLE
RETURN EXISTS (SELECT FROM jsonb_array_elements(patterns) AS pattern WHERE schema_name LIKE pattern ->> 0 AND own_name LIKE pattern ->> 1);

CREATE FUNCTION syncline.is_published(link_id text, table_id oid) RETURNS bool LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_publication_rel
        WHERE prrelid = table_id AND prpubid = (SELECT oid FROM pg_publication WHERE pubname = ('syncline_' || link_id)::name));
END $$;

-- A table, and the partitioned tables above it, the topmost first.
CREATE FUNCTION syncline.lineage(table_id oid) RETURNS TABLE (id oid, schema_name name, own_name name) LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN QUERY WITH RECURSIVE above (relation, height) AS (
        SELECT table_id, 0
        UNION ALL SELECT inhparent, height + 1 FROM above JOIN pg_inherits ON inhrelid = relation WHERE (SELECT relispartition FROM pg_class WHERE oid = relation))
    SELECT c.oid, (SELECT nspname FROM pg_namespace WHERE oid = relnamespace), relname FROM above JOIN pg_class c ON c.oid = relation ORDER BY height DESC;
END $$;

-- Changes whenever a table does, also within a transaction. It takes no lock on the table.
CREATE FUNCTION syncline.signature(table_id oid) RETURNS text LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN (SELECT md5(concat(c.xmin, c.ctid, relnamespace::regnamespace, ARRAY(
        SELECT concat(xmin, ctid) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
        UNION ALL SELECT concat(xmin, ctid) FROM pg_attrdef WHERE adrelid = c.oid
        UNION ALL SELECT concat(xmin, ctid) FROM pg_constraint WHERE conrelid = c.oid
        UNION ALL SELECT concat(xmin, ctid, indexrelid::regclass) FROM pg_index WHERE indrelid = c.oid
        UNION ALL SELECT concat(xmin, ctid) FROM pg_trigger WHERE tgrelid = c.oid
        UNION ALL SELECT concat(xmin, ctid) FROM pg_policy WHERE polrelid = c.oid
        UNION ALL SELECT concat(xmin, ctid) FROM pg_inherits WHERE inhrelid = c.oid
        UNION ALL SELECT concat(xmin, ctid) FROM pg_publication_rel WHERE prrelid = c.oid
        UNION ALL SELECT concat(objid, '.', refobjsubid) FROM pg_depend WHERE (refclassid, refobjid, classid) = ('pg_class'::regclass, c.oid, 'pg_class'::regclass) AND refobjsubid > 0
        ORDER BY 1))) FROM pg_class c WHERE c.oid = table_id);
END $$;

-- Tells of an object if it has changed, and returns its description. One that is new is told of only if `announce`.
CREATE FUNCTION syncline.notice_object(link_id text, object syncline.objects, announce bool) RETURNS jsonb LANGUAGE plpgsql {pinned} AS $$
DECLARE
    told syncline.source_objects;
    now jsonb;
BEGIN
    SELECT * INTO told FROM syncline.source_objects WHERE (link, class, id) = (link_id, object.class, object.id);
    IF told.signature = object.signature THEN
        RETURN told.known;
    END IF;
    INSERT INTO syncline.source_objects VALUES (link_id, object.class, object.id) ON CONFLICT DO NOTHING;
    SELECT * INTO told FROM syncline.source_objects WHERE (link, class, id) = (link_id, object.class, object.id) FOR UPDATE;
    now := syncline.describe_object(object);
    IF now ->> 'identity' IS NULL THEN
        RAISE 'an object was dropped while it was being described' USING ERRCODE = 'serialization_failure';
    END IF;
    IF told.known <> now AND object.kind IN ('enum', 'composite', 'domain', 'routine', 'extension') THEN
        told.edition := pg_current_wal_insert_lsn() - '0/0';
    END IF;
    UPDATE syncline.source_objects SET signature = object.signature, known = now, edition = told.edition WHERE (link, class, id) = (link_id, object.class, object.id);
    IF coalesce(told.known <> now, announce) THEN
        PERFORM syncline.tell(link_id, jsonb_build_object('object', jsonb_build_object('before', told.known, 'now', now, 'edition', told.edition)));
    END IF;
    RETURN now;
END $$;

-- Whether a link carries an object. One that lists its tables takes no function or type that they do not need.
CREATE FUNCTION syncline.carries(link_id text, object syncline.objects) RETURNS bool LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN EXISTS (SELECT FROM syncline.source_objects WHERE (link, class, id) = (link_id, object.class, object.id)) OR (
        SELECT CASE WHEN object.kind IN ('sequence', 'view', 'materialized_view')
            THEN syncline.matches(scope -> 'tables', nspname, object.name) AND NOT syncline.matches(scope -> 'exclude', nspname, object.name)
            ELSE scope -> 'whole' = 'true' END
        FROM syncline.source_links, pg_namespace n WHERE link = link_id AND n.oid = object.namespace);
END $$;

-- Tells of a table if it has changed. A `quiet` one is only recorded, since a snapshot is about to describe it.
CREATE FUNCTION syncline.notice(link_id text, table_id oid, occasion text, quiet bool DEFAULT false) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    told syncline.source_tables;
    signed text := syncline.signature(table_id);
    now jsonb;
    supports jsonb;
    is_published bool;
    rewritten bool;
BEGIN
    IF signed IS NULL OR EXISTS (SELECT FROM syncline.source_tables WHERE (link, id, signature) = (link_id, table_id, signed)) THEN
        RETURN;
    END IF;
    INSERT INTO syncline.source_tables VALUES (link_id, table_id) ON CONFLICT DO NOTHING;
    SELECT * INTO told FROM syncline.source_tables WHERE (link, id) = (link_id, table_id) FOR UPDATE;
    DELETE FROM syncline.rewrites WHERE (link, id) = (link_id, table_id);
    rewritten := FOUND;
    signed := syncline.signature(table_id);
    now := (
{describe}
    )::jsonb -> 0;
    IF now IS NULL THEN
        RAISE 'a table was dropped while it was being described' USING ERRCODE = 'serialization_failure';
    END IF;
    is_published := syncline.is_published(link_id, table_id);
    -- An empty signature marks one that the event trigger has taken out for the length of a statement.
    IF (told.published OR told.signature = '' AND now -> 'design' -> 'unlogged' = 'false') AND NOT is_published THEN
        PERFORM syncline.tell(link_id, jsonb_build_object('gone', jsonb_build_object('table', table_id::int8, 'how', 'unpublished')));
    END IF;
    -- A record with no signature is to be told of in any case.
    IF told.signature IS NULL OR rewritten OR told.known <> now THEN
        SELECT coalesce(jsonb_agg(syncline.notice_object(link_id, object, false)), '[]') INTO supports FROM syncline.supports(table_id) AS object;
        IF NOT quiet THEN
            -- A first copy that found no table missing has not made a partitioned table that had no partition yet.
            PERFORM syncline.tell(link_id, jsonb_build_object('described', jsonb_build_object('table', own.known, 'occasion', 'altered', 'supports', (
                SELECT coalesce(jsonb_agg(syncline.notice_object(link_id, object, false)), '[]') FROM syncline.supports(above.id) AS object))))
            FROM syncline.lineage(table_id) AS above, LATERAL (SELECT known FROM syncline.source_tables WHERE (link, id) = (link_id, above.id) OFFSET 0) AS own
            WHERE told.known IS NULL AND above.id <> table_id;
            told.edition := pg_current_wal_insert_lsn() - '0/0';
            told.refilled := CASE WHEN rewritten OR told.signature IS NULL OR occasion <> 'altered' AND told.known -> 'file' <> now -> 'file'
                AND told.known -> 'columns' <> now -> 'columns' THEN told.edition ELSE told.refilled END;
            PERFORM syncline.tell(link_id, jsonb_build_object('described', jsonb_build_object(
                'table', jsonb_set(now, '{design,edition}', to_jsonb(told.edition)),
                'occasion', CASE WHEN rewritten THEN 'rewritten' ELSE occasion END,
                'watched', EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'syncline_rewrite' AND evtenabled <> 'D'),
                'before', CASE WHEN now -> 'partitioned' = 'true' THEN told.known END,
                'supports', supports)));
        END IF;
    END IF;
    UPDATE syncline.source_tables SET (signature, known, edition, refilled, published, parents) =
        (signed, now, told.edition, told.refilled, is_published, ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = table_id))
    WHERE (link, id) = (link_id, table_id);
END $$;

-- Tells of the objects among `ids` that are gone: views, or else the others. With no `ids`, it looks at all.
-- A function may depend on a table as well as a table on it, so it is named both times.
CREATE FUNCTION syncline.forget_objects(link_id text, ids oid[], views bool) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    removed jsonb;
BEGIN
    WITH gone AS (
        SELECT class, id, known, (known ->> 'kind' LIKE '%view') = views AS done
        FROM unnest(coalesce(ids, ARRAY(SELECT id FROM syncline.source_objects WHERE link = link_id))) AS given,
             LATERAL (SELECT * FROM syncline.source_objects WHERE (link, id) = (link_id, given) OFFSET 0) AS own
        WHERE (SELECT true FROM syncline.objects WHERE (class, id) = (own.class, own.id)) IS NULL),
    forgotten AS (DELETE FROM syncline.source_objects WHERE link = link_id AND (class, id) IN (SELECT class, id FROM gone WHERE done))
    SELECT jsonb_agg(known - 'creation' - 'members' ORDER BY id DESC) INTO removed FROM gone WHERE done OR known ->> 'kind' = 'routine';
    PERFORM syncline.tell(link_id, jsonb_build_object('removed', removed)) WHERE removed IS NOT NULL;
END $$;

-- Tells of tables that have left the link, those below first.
CREATE FUNCTION syncline.forget_tables(link_id text, ids oid[], how text) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    told record;
    removed jsonb := '[]';
BEGIN
    FOR told IN
        WITH gone AS (DELETE FROM syncline.source_tables WHERE link = link_id AND id = ANY (ids) RETURNING *)
        SELECT id, known -> 'name' AS name, known -> 'partitioned' = 'true' AS partitioned FROM gone ORDER BY length(known ->> 'ancestry') DESC, id DESC
    LOOP
        IF NOT told.partitioned THEN
            PERFORM syncline.tell(link_id, jsonb_build_object('gone', jsonb_build_object('table', told.id::int8, 'how', how)));
        ELSIF how <> 'unlinked' THEN
            removed := removed || (told.name || jsonb_build_object(
                'kind', 'partitioned_table', 'identity', format('%I.%I', told.name ->> 'schema', told.name ->> 'name')));
        END IF;
    END LOOP;
    PERFORM syncline.tell(link_id, jsonb_build_object('removed', removed)) WHERE removed <> '[]';
END $$;

REVOKE ALL ON FUNCTION syncline.tell, syncline.notice_object, syncline.notice, syncline.forget_objects, syncline.forget_tables FROM PUBLIC;
