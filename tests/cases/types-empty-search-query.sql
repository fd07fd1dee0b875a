-- A search query made only of stop words is empty, and has no binary form that a server takes back.
-- @schema
CREATE TABLE searches (id int PRIMARY KEY, q tsquery);
-- @source
INSERT INTO searches VALUES (1, plainto_tsquery('english', 'the'));
-- @changes
INSERT INTO searches VALUES (2, plainto_tsquery('english', 'a')), (3, 'cat & dog');
