-- What a link needs to know of the source's server. $1 is the link's slot.
SELECT json_build_object(
  'wal_level', current_setting('wal_level'),
  'max_slots', current_setting('max_replication_slots')::int,
  'free_slots', current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
  'has_slot', EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1::name),
  'max_senders', current_setting('max_wal_senders')::int,
  'free_senders', current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication),
  'replicates', (SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user)
    OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')),
  'may_publish', has_database_privilege(current_database(), 'CREATE'),
  'any_standby_is_synchronous', current_setting('synchronous_standby_names') ~ '\*',
  'publishes_all', (SELECT min(pubname::text) FROM pg_publication WHERE puballtables),
  'large_objects', EXISTS (SELECT FROM pg_largeobject_metadata),
      'has_trigger', EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'syncline_end' AND evtenabled <> 'D'),
    'standbys_may_lag', coalesce(current_setting('synchronized_standby_slots', true) = '', false)
        AND EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical'),
'keeps_any_log', current_setting('max_slot_wal_keep_size') = '-1'
)::text
