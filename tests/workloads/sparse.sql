-- Inserts, five to a transaction, with only the restart points that the server logs by itself.
-- @schema
create table events (id bigint primary key, account int not null, at timestamptz not null, amount numeric(12,2), kind text, note text);
-- @sparse
-- @changes
do $$ begin for i in 0..199999 loop
  insert into events select g, g % 50000, clock_timestamp(), g % 100000 / 100.0, 'kind-' || g % 20, md5(g::text) from generate_series(i*5+1, i*5+5) g; commit; end loop; end $$;
