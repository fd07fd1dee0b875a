-- A second unique index, whose values change, and now and then pass from one row to another.
-- @schema
create table users (id int primary key, email text not null unique, logins int not null);
-- @source
insert into users select g, 'user' || g || '@example.org', 0 from generate_series(1, 300000) g;
-- @changes
do $$ declare a int; b int; freed text; begin for i in 300001..500000 loop
  a := 1 + floor(random() * (i - 1)); b := 1 + floor(random() * (i - 1));
  insert into users values (i, 'user' || i || '@example.org', 0);
  update users set logins = logins + 1 where id = a;
  if i % 10 = 0 then
    select email into freed from users where id = b;
    update users set email = 'moved' || i || '@example.org' where id = b;
    if i % 1000 = 0 then update users set email = freed where id = a; end if;
  end if;
  commit; end loop; end $$;
