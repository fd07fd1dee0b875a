-- Documents of a kilobyte of jsonb, one in ten with 6 KB out of line, which most updates leave alone.
-- @schema
create table documents (id int primary key, version int not null, body jsonb not null, attachment text);
create function body(int) returns jsonb language sql
  return (select jsonb_object_agg('field' || f, case when f % 2 = 0 then to_jsonb(md5(($1 + f)::text)) else to_jsonb($1 * f) end) from generate_series(1, 24) f);
create function attachment(int) returns text language sql
  return (select string_agg(md5(($1 + f)::text), '') from generate_series(1, 190) f where $1 % 10 = 0);
-- @source
insert into documents select g, 0, body(g), attachment(g) from generate_series(1, 30000) g;
-- @changes
do $$ declare old int; begin for i in 30001..90000 loop
  old := i - 1 - floor(random() * 30000);
  insert into documents values (i, 0, body(i), attachment(i));
  update documents set version = version + 1, body = jsonb_set(body, '{field1}', to_jsonb(i)) where id = old;
  commit; end loop; end $$;
