SELECT json_build_object(
  'position', position,
  'sync_point', sync_point,
  'object_edition', object_edition,

    'early', early,
    'control', control,
  'grouping', grouping,
  'group_positions', (SELECT coalesce(json_agg(position ORDER BY number), '[]') FROM syncline.target_groups WHERE link = $1),
  'group_counts', (SELECT coalesce(json_agg(g), '[]') FROM syncline.target_groups g WHERE link = $1),
  'counts', to_json(l),
  'tables', (SELECT coalesce(json_object_agg(id, json_build_object('source', source, 'target', target::oid::int8,
               'snapshot', snapshot, 'loading', loading, 'behind', behind, 'created', created, 'due', due,
                       'name', (SELECT json_build_object('schema', nspname, 'name', relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = target))), '{}')
             FROM syncline.target_tables WHERE link = $1),
  'steps', (SELECT coalesce(json_object_agg(number, step), '{}') FROM syncline.target_steps WHERE link = $1 AND failure IS NULL),
  'notes', (SELECT coalesce(json_agg(failure ORDER BY number), '[]') FROM syncline.target_steps WHERE link = $1 AND failure IS NOT NULL)
)::text
FROM syncline.target_links l WHERE link = $1
