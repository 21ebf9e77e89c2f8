-- 2,000 shops, each with 20 customers and 80 orders, arriving in no particular order.
INSERT INTO input
SELECT format('%s:%s:%s', shop, CASE WHEN i <= 20 THEN 'customer' ELSE 'order' END, i)
  FROM (SELECT 'acme' UNION ALL SELECT 'shop' || n FROM generate_series(2, 2000) n) s (shop),
       generate_series(1, 100) i
 ORDER BY md5(shop || i);
