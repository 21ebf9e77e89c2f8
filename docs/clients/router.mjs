// Finds a key's partition, with the map from prefixroute.routing_map().
import { xxh3 } from "@node-rs/xxhash";

export class Router {
  constructor(map) {
    if (map.version !== 1 || map.rule.hash !== "xxh3") {
      throw new RangeError("this router reads only version 1 maps of xxh3 rules");
    }
    this.rule = map.rule;
    this.overrides = new Map(map.overrides.map((o) => [o.prefix, o]));
    this.partitions = new Map(map.partitions.map((p) => [`${p.modulus} ${p.remainder}`, p]));
    this.moduli = new Set(map.partitions.map((p) => BigInt(p.modulus)));
  }

  prefix(key) {
    const { take, delimiter, segments, chars, missing } = this.rule;
    if (take === "chars") {
      const characters = [...key]; // code points, not UTF-16 units
      if (characters.length >= chars) return characters.slice(0, chars).join("");
    } else if (take === "tag") {
      const start = key.indexOf("{") + 1;
      const end = key.indexOf("}", start);
      if (start > 0 && end > start) return key.slice(start, end);
    } else if (key.includes(delimiter)) {
      const parts = key.split(delimiter);
      if (take === "suffix") return parts.slice(1).join(delimiter);
      if (parts.length >= segments.at(-1)) return segments.map((n) => parts[n - 1]).join(delimiter);
    }
    if (missing === "whole_key") return key;
    throw new RangeError(`key ${JSON.stringify(key)} has no prefix`);
  }

  slot(key) {
    const prefix = this.prefix(key);
    const { pin, span = this.rule.span } = this.overrides.get(prefix) ?? {};
    const base = pin === undefined ? xxh3.xxh64(prefix) : BigInt(pin);
    return BigInt.asUintN(64, base + (xxh3.xxh64(key, 1n) % BigInt(span + 1)));
  }

  partition(key) {
    const slot = this.slot(key);
    for (const modulus of this.moduli) {
      const partition = this.partitions.get(`${modulus} ${slot % modulus}`);
      if (partition) return partition;
    }
    throw new RangeError(`no partition takes key ${JSON.stringify(key)}`);
  }
}
