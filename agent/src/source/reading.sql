-- The source's log, its clock, and the slot and publication named $1.
SELECT json_build_object(
  'flushed', pg_current_wal_flush_lsn(),
  'unix_micros', (extract(epoch FROM clock_timestamp()) * 1000000)::int8,
  'free_slots', current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
  'keeps_any_log', current_setting('max_slot_wal_keep_size') = '-1',
  'published', EXISTS (SELECT FROM pg_publication WHERE pubname = $1::name),
  'slot', (
    SELECT json_build_object('confirmed', confirmed_flush_lsn, 'restart', restart_lsn, 'holder', active_pid,
      'invalidated', coalesce(to_jsonb(s) ->> 'invalidation_reason', CASE WHEN wal_status = 'lost' THEN 'wal_removed' END))
    FROM pg_replication_slots s WHERE slot_name = $1::name AND database = current_database()),
  'in_doubt', ARRAY(
    SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND prepared < now() - interval '1s'
    ORDER BY prepared LIMIT 100),
  -- A slot that is being made waits for every transaction that has written.
  'awaited', CASE WHEN EXISTS (
      SELECT FROM pg_replication_slots WHERE starts_with(slot_name, $1) AND confirmed_flush_lsn IS NULL) THEN (
    SELECT coalesce(json_agg('the first copy waits for ' || what), '[]') FROM (
      SELECT format('the open transaction of process %s (role %s)', pid, usename) FROM pg_stat_activity
      WHERE backend_xid IS NOT NULL AND coalesce(xact_start < now() - interval '1s', true)
      UNION ALL SELECT format('prepared transaction %s', to_json(gid)) FROM pg_prepared_xacts
      LIMIT 10) AS open (what))
    ELSE '[]' END
)::text
