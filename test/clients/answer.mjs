// Reads [[map, keys], ...], and writes each key's [prefix, slot, partition], or null if refused.
import { readFileSync } from "node:fs";
import { Router } from "./router.mjs";

function answer(map, key) {
  try {
    const router = new Router(map);
    return [router.prefix(key), String(router.slot(key)), router.partition(key).name];
  } catch (error) {
    if (error instanceof RangeError) return null;
    throw error;
  }
}

const questions = JSON.parse(readFileSync(0, "utf8"));
console.log(JSON.stringify(questions.map(([map, keys]) => keys.map((key) => answer(map, key)))));
