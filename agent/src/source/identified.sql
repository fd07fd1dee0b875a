-- Whether table c can be published as it is: its updates and deletes would go on working, and name their rows.
(c.relreplident = 'f' OR EXISTS (
  SELECT FROM pg_index i
  WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
    AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
    -- Generated columns are sent only from version 18 on.
    AND (current_setting('server_version_num')::int >= 180000 OR NOT EXISTS (
      SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (i.indkey) AND attgenerated <> ''))))
