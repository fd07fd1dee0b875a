-- Moves link $1, or one of its import groups, from position $2 to $3, if it is still under epoch $4, and adds to its counts.
UPDATE syncline.{table} SET
  position = {to},
  transactions = transactions OPERATOR(pg_catalog.+) $5::pg_catalog.int8,
  inserts = inserts OPERATOR(pg_catalog.+) $6::pg_catalog.int8,
  updates = updates OPERATOR(pg_catalog.+) $7::pg_catalog.int8,
  deletes = deletes OPERATOR(pg_catalog.+) $8::pg_catalog.int8,
  truncates = truncates OPERATOR(pg_catalog.+) $9::pg_catalog.int8,
  settled = settled OPERATOR(pg_catalog.+) $10::pg_catalog.int8
WHERE {row} link OPERATOR(pg_catalog.=) $1
  AND position OPERATOR(pg_catalog.=) {from}
  AND epoch OPERATOR(pg_catalog.=) $4::pg_catalog.int8
