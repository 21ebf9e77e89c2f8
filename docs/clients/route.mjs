// Sends a key straight to its partition.
// Usage: node route.mjs TABLE [KEY...], with the PG* variables set for the coordinator.
// With no KEY, it reads one from each line of its input.
import { argv, stdin } from "node:process";
import { createInterface } from "node:readline";
import pg from "pg";
import { Router } from "./router.mjs";

async function query({ host, hostaddr, port, dbname }, text, values) {
  const client = new pg.Client({ host: hostaddr ?? host, port, database: dbname });
  await client.connect();
  try {
    return (await client.query(text, values)).rows;
  } finally {
    await client.end();
  }
}

const [table, ...keys] = argv.slice(2);
let map, router;

async function fetchMap() {
  [{ map }] = await query({}, "SELECT prefixroute.routing_map($1) AS map", [table]);
  router = new Router(map);
}

// On a shard, name the partition: the table there has no rows for a tenant that has left.
// On the coordinator, name the table, which finds the row wherever it is.
function readByMap(key) {
  const { server, schema, name } = router.partition(key);
  const source = server === null ? map.table : [schema, name].map(pg.escapeIdentifier).join(".");
  const column = pg.escapeIdentifier(map.key_column);
  return query(server === null ? {} : map.servers[server],
    `SELECT to_jsonb(t.*)::text AS row FROM ${source} t WHERE ${column} = $1`, [key]);
}

async function read(key) {
  try {
    return await readByMap(key);
  } catch (error) {
    // The partition has moved, or its server has been drained and is gone.
    if (!["42P01", "40001", "3D000"].includes(error.code) && !error.syscall) throw error;
    await fetchMap();
    return readByMap(key);
  }
}

await fetchMap();
for await (const key of keys.length > 0 ? keys : createInterface({ input: stdin })) {
  for (const { row } of await read(key)) console.log(row);
}
