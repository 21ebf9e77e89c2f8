// Sends a key straight to its partition.
// Usage: node route.mjs TABLE KEY, with the PG* variables set for the coordinator.
import { argv } from "node:process";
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

const [table, key] = argv.slice(2);
const [{ map }] = await query({}, "SELECT prefixroute.routing_map($1) AS map", [table]);
const partition = new Router(map).partition(key);
const [schema, name, column] =
  [partition.schema, partition.name, map.key_column].map(pg.escapeIdentifier);
const rows = await query(
  partition.server === null ? {} : map.servers[partition.server],
  `SELECT to_jsonb(t.*)::text AS row FROM ${schema}.${name} t WHERE ${column} = $1`, [key]);
for (const { row } of rows) console.log(row);
