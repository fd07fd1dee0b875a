-- The event triggers. They tell each link of a schema change within its transaction, publish new tables, and keep every
-- published table writable. Whatever goes wrong in here is undone and left to the agent's poll, so the user's statement
-- never fails. They wait for a lock for less than `deadlock_timeout`.

-- Does for one link all that a statement's change to a table calls for. `made` says that the statement created it.
CREATE FUNCTION syncline.attend(link_id text, table_id oid, made bool) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    told syncline.source_tables;
    subject record;
    publication name := 'syncline_' || link_id;
BEGIN
    SELECT * INTO told FROM syncline.source_tables WHERE (link, id) = (link_id, table_id);
    IF told.signature = syncline.signature(table_id) THEN
        RETURN;
    END IF;
    SELECT relkind = 'r' AND relpersistence = 'p' AS has_log, relkind = 'p' AS partitioned, syncline.is_published(link_id, table_id) AS published,
           -- No identity can serve such a table.
           EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped) AND (relreplident = 'f' OR NOT {identified}) AS unfit
    INTO subject FROM pg_class c WHERE c.oid = table_id;
    IF told IS NULL THEN
        -- A table that a rule shapes is left to the agent, which binds it before any of its rows are sent.
        IF (subject.has_log AND NOT subject.unfit OR subject.partitioned) IS NOT TRUE OR NOT (
            SELECT bool_or(syncline.matches(scope -> 'tables', schema_name, own_name)) AND NOT bool_or(
                schema_name ~ '^(pg_.*|information_schema|syncline)$' OR syncline.matches((scope -> 'exclude') || (scope -> 'rules'), schema_name, own_name))
            FROM syncline.lineage(table_id), syncline.source_links WHERE link = link_id)
        THEN
            RETURN;
        END IF;
        PERFORM syncline.notice(link_id, above.id, 'altered') FROM syncline.lineage(table_id) AS above
        WHERE above.id <> table_id AND NOT EXISTS (SELECT FROM syncline.source_tables own WHERE (link, own.id) = (link_id, above.id));
    END IF;
    -- One that has taken a name which a rule matches must not go on being sent whole. It starts afresh, as a new table does.
    IF subject.published AND NOT EXISTS (SELECT FROM syncline.source_mappings WHERE (id, link) = (table_id, link_id) AND json_array_length(bound -> 'bindings') > 0) AND EXISTS (
        SELECT FROM syncline.lineage(table_id) AS own, syncline.source_links
        WHERE link = link_id AND syncline.matches(scope -> 'rules', schema_name, own_name) AND own.id <> ALL (told.parents)
          AND (own.id <> table_id OR told.known -> 'name' <> jsonb_build_object('schema', schema_name, 'name', own_name)))
    THEN
        EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', publication, table_id::regclass);
        PERFORM syncline.forget_tables(link_id, ARRAY[table_id], 'dropped');
        RETURN;
    END IF;
    IF subject.has_log AND subject.unfit AND subject.published THEN
        EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', publication, table_id::regclass);
    ELSIF subject.has_log AND NOT subject.unfit THEN
        PERFORM syncline.mend_identity(table_id);
        IF NOT subject.published AND told.published IS NOT TRUE THEN
            EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', publication, table_id::regclass);
        END IF;
    END IF;
    PERFORM syncline.notice(link_id, table_id, CASE WHEN made AND pg_relation_size(table_id) = 0 THEN 'created' ELSE 'altered' END);
END $$;

-- The same for the objects among `ids`: views, which come after tables, or else the others.
CREATE FUNCTION syncline.attend_objects(link_id text, ids oid[], views bool) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    PERFORM syncline.notice_object(link_id, object, true) FROM unnest(ids) AS given, LATERAL (
        SELECT own FROM syncline.objects own WHERE id = given AND (kind LIKE '%view') = views OFFSET 0) AS found (object)
    WHERE syncline.carries(link_id, object);
END $$;

CREATE FUNCTION syncline.guard() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER {pinned} SET lock_timeout = '500ms' AS $$
DECLARE
    caller text;
    link_id text;
    links text[];
    ids oid[];
    made oid[];
    touched oid[];
    table_id oid;
    unlogs bool;
    patience interval := current_setting('statement_timeout');
BEGIN
    GET DIAGNOSTICS caller = PG_CONTEXT;
    unlogs := TG_TAG = 'ALTER TABLE' AND concat(current_query(), caller) ~* '\mset\s+unlogged\M';
    IF caller LIKE '%syncline.mend\_identity(%' OR TG_TAG ~ 'PUBLICATION|GRANT|REVOKE|COMMENT|REFRESH' OR TG_EVENT = 'ddl_command_start' AND NOT unlogs THEN
        RETURN;
    ELSIF TG_EVENT = 'sql_drop' THEN
        ids := ARRAY(SELECT objid FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary AND schema_name IS DISTINCT FROM 'syncline');
    ELSIF TG_EVENT = 'ddl_command_end' THEN
        SELECT array_agg(objid), array_agg(objid) FILTER (WHERE command_tag IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO')) INTO ids, made
        FROM pg_event_trigger_ddl_commands() WHERE NOT in_extension AND coalesce(schema_name, '') NOT IN ('pg_temp', 'syncline');
    END IF;
    IF TG_EVENT IN ('sql_drop', 'ddl_command_end') AND coalesce(ids, '{}') = '{}' AND NOT unlogs THEN
        RETURN;
    END IF;

    -- The statement's own time limit cannot be caught, so no wait may use much of it up.
    IF patience > '0' THEN
        patience := least(patience - (clock_timestamp() - statement_timestamp()), '5s') / 10;
        PERFORM set_config('lock_timeout', greatest(1, extract(epoch FROM patience) * 1000)::int::text, true);
    END IF;

    -- A restored dump has the links' records and publications, but not their slots. Its tables need only stay writable.
    links := ARRAY(SELECT link FROM syncline.source_links JOIN pg_replication_slots ON slot_name = ('syncline_' || link)::name
                   WHERE database = current_database() AND scope IS NOT NULL ORDER BY link);

    IF TG_EVENT = 'table_rewrite' THEN
        -- A new default or type (2, 4) changes values. A table that is made logged (1) has rows that were never sent.
        table_id := pg_event_trigger_table_rewrite_oid();
        INSERT INTO syncline.rewrites SELECT link, id FROM syncline.source_tables
        WHERE link = ANY (links) AND id = ANY (ARRAY(SELECT id FROM syncline.lineage(table_id)))
          AND (pg_event_trigger_table_rewrite_reason() & 6 <> 0 OR (SELECT relpersistence FROM pg_class WHERE oid = table_id) = 'u');
        RETURN;
    ELSIF TG_EVENT = 'ddl_command_start' THEN
        -- A published table cannot be made unlogged, and here only the statement's text says which is meant. Those that
        -- stay logged are published again when it ends, so no other transaction sees them missing.
        FOR link_id, table_id IN
            SELECT DISTINCT link, c.oid
            FROM regexp_matches(concat(current_query(), ' ', caller),
                     '\malter\s+table\s+(?:if\s+exists\s+)?(?:only\s+)?(?:(?:(?:"[^"]*")+|[\w$]+)\s*\.\s*)*((?:"[^"]*")+|[\w$]+)[^;]*\mset\s+unlogged\M', 'gi') AS written
            JOIN pg_class c ON relname = (parse_ident(written[1]))[1]::name
            JOIN syncline.source_links ON syncline.is_published(link, c.oid)
            WHERE pg_has_role(session_user, relowner, 'MEMBER')
        LOOP
            BEGIN
                UPDATE syncline.source_tables SET published = false, signature = '' WHERE (link, id) = (link_id, table_id);
                EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', 'syncline_' || link_id, table_id::regclass);
            EXCEPTION WHEN lock_not_available THEN NULL;
            END;
        END LOOP;
        RETURN;
    END IF;

    -- A statement on one table may change those below it, and a drop names no table at all. Each holds a lock on them.
    touched := ARRAY(
        SELECT oid FROM pg_class WHERE oid = ANY (ids) AND relkind IN ('r', 'p')
        UNION SELECT indrelid FROM pg_index WHERE indexrelid = ANY (ids)
        UNION SELECT conrelid FROM pg_constraint WHERE oid = ANY (ids) AND conrelid <> 0
        UNION SELECT tgrelid FROM pg_trigger WHERE oid = ANY (ids)
        UNION SELECT polrelid FROM pg_policy WHERE oid = ANY (ids)
        UNION SELECT refobjid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = ANY (ids) AND refclassid = classid AND refobjsubid > 0
        UNION SELECT id FROM syncline.source_tables, unnest(ids) AS sequence
        WHERE TG_TAG = 'ALTER SEQUENCE' AND known -> 'design' -> 'parts' @> jsonb_build_array(jsonb_build_object('id', sequence::int8))
        UNION SELECT id FROM syncline.source_tables WHERE unlogs AND signature = ''
        UNION SELECT oid FROM pg_class WHERE TG_TAG = 'ALTER SCHEMA' AND relnamespace = ANY (ids) AND relkind IN ('r', 'p'));
    IF TG_EVENT = 'sql_drop' OR EXISTS (SELECT FROM pg_class WHERE oid = ANY (touched) AND relhassubclass) THEN
        touched := touched || ARRAY(
            WITH RECURSIVE below (id) AS (
                SELECT unnest(touched)
                UNION SELECT child FROM below, LATERAL (
                    SELECT inhrelid FROM pg_inherits WHERE inhparent = below.id
                    UNION ALL SELECT own.id FROM syncline.source_tables own WHERE parents @> ARRAY[below.id]) AS children (child))
            SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode ~ '^(Share|Exclusive|AccessExclusive)'
              AND (TG_EVENT = 'sql_drop' OR relation IN (TABLE below)) AND (SELECT relkind FROM pg_class WHERE oid = relation) IN ('r', 'p'));
    END IF;
    touched := ARRAY(
        WITH RECURSIVE above (id, relation, height) AS (
            SELECT id, id, 0 FROM unnest(touched) AS id
            UNION SELECT id, inhparent, height + 1 FROM above JOIN pg_inherits ON inhrelid = relation)
        SELECT id FROM above WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = id AND deptype = 'e')
        GROUP BY id ORDER BY max(height), id);
    PERFORM syncline.mend_identity(c.oid) FROM pg_class c
    WHERE c.oid = ANY (touched) AND EXISTS (SELECT FROM syncline.source_links WHERE syncline.is_published(link, c.oid))
      AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped);

    FOREACH link_id IN ARRAY links LOOP
        BEGIN
            IF TG_EVENT = 'sql_drop' THEN
                PERFORM syncline.forget_objects(link_id, ids, true);
            ELSE
                ids := ids || ARRAY(SELECT reltype FROM pg_class WHERE oid = ANY (ids) AND relkind = 'c');
                IF TG_TAG = 'ALTER SCHEMA' THEN
                    ids := ids || ARRAY(SELECT id FROM syncline.objects WHERE namespace = ANY (ids) AND id <> ALL (ids));
                END IF;
                PERFORM syncline.attend_objects(link_id, ids, false);
            END IF;
            FOREACH table_id IN ARRAY touched LOOP
                PERFORM syncline.attend(link_id, table_id, table_id = ANY (made));
            END LOOP;
            IF TG_EVENT = 'sql_drop' THEN
                PERFORM syncline.forget_tables(link_id, ARRAY(SELECT id FROM unnest(ids) AS id WHERE syncline.signature(id) IS NULL), 'dropped');
                PERFORM syncline.forget_objects(link_id, ids, false);
            ELSIF TG_TAG ~ 'VIEW|SCHEMA|TABLE' THEN
                PERFORM syncline.attend_objects(link_id, ids, true);
            END IF;
        EXCEPTION WHEN OTHERS THEN
            RAISE LOG 'syncline.guard, for link %: %', link_id, SQLERRM;
        END;
    END LOOP;
EXCEPTION WHEN OTHERS THEN
    RAISE LOG 'syncline.guard: %', SQLERRM;
END $$;
REVOKE ALL ON FUNCTION syncline.attend, syncline.attend_objects FROM PUBLIC;

CREATE EVENT TRIGGER syncline_start ON ddl_command_start WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION syncline.guard();
CREATE EVENT TRIGGER syncline_rewrite ON table_rewrite EXECUTE FUNCTION syncline.guard();
CREATE EVENT TRIGGER syncline_drop ON sql_drop EXECUTE FUNCTION syncline.guard();
CREATE EVENT TRIGGER syncline_end ON ddl_command_end EXECUTE FUNCTION syncline.guard();
ALTER EVENT TRIGGER syncline_start ENABLE ALWAYS;
ALTER EVENT TRIGGER syncline_rewrite ENABLE ALWAYS;
ALTER EVENT TRIGGER syncline_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER syncline_end ENABLE ALWAYS;
