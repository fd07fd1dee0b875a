-- Random uuid keys: inserts, and updates of earlier rows.
-- @schema
create table sessions (id uuid primary key, owner int not null, seen timestamptz not null, agent text);
-- @source
insert into sessions select md5(g::text)::uuid, g % 9973, now(), 'agent ' || g % 50 from generate_series(1, 500000) g;
-- @changes
do $$ declare old int; begin for i in 500001..750000 loop
  old := 1 + floor(random() * (i - 1));
  insert into sessions values (md5(i::text)::uuid, i % 9973, clock_timestamp(), 'agent ' || i % 50);
  update sessions set seen = clock_timestamp() where id = md5(old::text)::uuid;
  commit; end loop; end $$;
