-- Composite keys, foreign keys and partitions: an order with three lines, and an earlier one delivered.
-- @schema
create table customers (store int, id int, spent numeric(12,2) not null, primary key (store, id));
create table orders (store int, id int, customer int not null, state text not null, primary key (store, id),
  foreign key (store, customer) references customers) partition by hash (store);
create table lines (store int, "order" int, number int, item int not null, price numeric(8,2), primary key (store, "order", number),
  foreign key (store, "order") references orders) partition by hash (store);
do $$ begin for p in 0..3 loop
  execute format('create table orders%s partition of orders for values with (modulus 4, remainder %1$s);
                  create table lines%1$s partition of lines for values with (modulus 4, remainder %1$s)', p); end loop; end $$;
-- @source
insert into customers select s, c, 0 from generate_series(0, 19) s, generate_series(1, 5000) c;
-- @changes
set plan_cache_mode = force_generic_plan;
do $$ declare c int; begin for i in 1..100000 loop
  c := 1 + floor(random() * 5000);
  insert into orders values (i % 20, i, c, 'new');
  insert into lines select i % 20, i, n, random() * 100000, random() * 100 from generate_series(1, 3) n;
  update customers set spent = spent + 150 where (store, id) = (i % 20, c);
  update orders set state = 'delivered' where (store, id) = (i % 20, i - 20000);
  commit; end loop; end $$;
