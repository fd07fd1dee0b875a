-- Updates and inserts, with a change of a key in one transaction of a hundred.
-- @schema
create table stock (id int primary key, quantity int not null, label text);
-- @source
insert into stock select g, 0, md5(g::text) from generate_series(1, 300000) g;
-- @changes
do $$ declare a int; begin for i in 300001..550000 loop
  a := 1 + floor(random() * (i - 1));
  insert into stock values (i, 0, md5(i::text));
  if i % 100 = 0 then update stock set id = -i where id = a; else update stock set quantity = quantity + 1 where id = a; end if;
  commit; end loop; end $$;
