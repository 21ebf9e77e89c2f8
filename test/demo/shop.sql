-- 2,000 shops of 100 rows each, but for a busy one, arriving in no particular order.
INSERT INTO input
SELECT format('%s:%s:%s', shop, CASE WHEN i % 5 = 0 THEN 'customer' ELSE 'order' END, i)
  FROM (SELECT 'acme', 25000 UNION ALL SELECT 'shop' || n, 100 FROM generate_series(2, 2000) n) s (shop, size),
       generate_series(1, size) i
 ORDER BY md5(shop || i);
