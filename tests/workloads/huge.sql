-- One transaction of 1.5 million inserts.
-- @schema
create table events (id bigint primary key, account int not null, at timestamptz not null, amount numeric(12,2), kind text, note text);
-- @changes
insert into events select g, g % 50000, clock_timestamp(), g % 100000 / 100.0, 'kind-' || g % 20, md5(g::text) from generate_series(1, 1500000) g;
