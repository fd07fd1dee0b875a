-- 300 tables, each transaction touching two at random.
-- @schema
do $$ begin for t in 1..300 loop
  execute format('create table t%s (id int primary key, n int not null, note text)', t); end loop; end $$;
-- @source
do $$ begin for t in 1..300 loop
  execute format('insert into t%s select g, 0, md5(g::text) from generate_series(1, 1000) g', t); end loop; end $$;
-- @changes
do $$ begin for i in 1001..251000 loop
  execute format('insert into t%s values ($1, 0, md5($1::text))', 1 + floor(random() * 300)) using i;
  execute format('update t%s set n = n + 1 where id = $1', 1 + floor(random() * 300)) using 1 + floor(random() * 1000)::int;
  commit; end loop; end $$;
