-- Updates and deletes in a table with no key, which has an index that finds its rows.
-- @schema
create table readings (sensor int not null, value int, note text);
create index on readings (sensor);
-- @source
insert into readings select g / 2, g, md5(g::text) from generate_series(1, 400000) g;
-- @changes
do $$ declare a int; begin for i in 1..150000 loop
  a := floor(random() * 200000);
  update readings set value = value + 1 where sensor = a;
  if i % 10 = 0 then delete from readings where sensor = a; insert into readings values (a, i, md5(i::text)); end if;
  commit; end loop; end $$;
