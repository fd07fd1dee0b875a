WITH gone AS (DELETE FROM syncline.target_groups WHERE link = $1 RETURNING *)
UPDATE syncline.target_links l SET (grouping, transactions, inserts, updates, deletes, truncates, settled) = (
  SELECT NULL::json, sum(transactions), sum(inserts), sum(updates), sum(deletes), sum(truncates), sum(settled)
  FROM (SELECT transactions, inserts, updates, deletes, truncates, settled FROM gone
        UNION ALL SELECT l.transactions, l.inserts, l.updates, l.deletes, l.truncates, l.settled) AS counts)
WHERE link = $1;
