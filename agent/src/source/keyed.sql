-- Whether table c has a key that can serve as its replica identity, were that set to {identity}.
EXISTS (
  SELECT FROM pg_index i
  WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
    AND CASE {identity} WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
    -- Generated columns are sent only from version 18 on.
    AND (current_setting('server_version_num')::int >= 180000 OR NOT EXISTS (
      SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (i.indkey) AND attgenerated <> '')))
