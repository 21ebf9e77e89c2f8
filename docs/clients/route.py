"""Sends a key straight to its partition, with the map from prefixroute.routing_map().

Usage: route.py TABLE KEY, with the PG* variables set for the coordinator.
"""
import sys

import psycopg
from psycopg.sql import SQL, Identifier
from xxhash import xxh3_64_intdigest as xxh3


class Router:
    def __init__(self, routing_map):
        self.rule = routing_map["rule"]
        if routing_map["version"] != 1 or self.rule["hash"] != "xxh3":
            raise ValueError("this router reads only version 1 maps of xxh3 rules")
        self.overrides = {o["prefix"]: o for o in routing_map["overrides"]}
        self.partitions = {(p["modulus"], p["remainder"]): p for p in routing_map["partitions"]}
        self.moduli = {modulus for modulus, _ in self.partitions}

    def prefix(self, key):
        rule = self.rule
        if rule["take"] == "chars":
            if len(key) >= rule["chars"]:
                return key[:rule["chars"]]
        elif rule["take"] == "tag":
            start = key.find("{") + 1
            end = key.find("}", start)
            if 0 < start < end:
                return key[start:end]
        elif rule["delimiter"] in key:
            parts = key.split(rule["delimiter"])
            if rule["take"] == "suffix":
                return rule["delimiter"].join(parts[1:])
            if len(parts) >= rule["segments"][-1]:
                return rule["delimiter"].join(parts[n - 1] for n in rule["segments"])
        if rule["missing"] == "whole_key":
            return key
        raise ValueError(f"key {key!r} has no prefix")

    def slot(self, key):
        prefix = self.prefix(key)
        own = self.overrides.get(prefix, {})
        base = int(own["pin"]) if "pin" in own else xxh3(prefix.encode())
        span = own.get("span", self.rule["span"])
        return (base + xxh3(key.encode(), seed=1) % (span + 1)) % 2**64

    def partition(self, key):
        slot = self.slot(key)
        for modulus in self.moduli:
            if (modulus, slot % modulus) in self.partitions:
                return self.partitions[modulus, slot % modulus]
        raise LookupError(f"no partition takes key {key!r}")


def main(table, key):
    with psycopg.connect() as coordinator:
        [routing_map] = coordinator.execute(
            "SELECT prefixroute.routing_map(%s)", [table]).fetchone()
    partition = Router(routing_map).partition(key)
    with psycopg.connect(**routing_map["servers"].get(partition["server"], {})) as shard:
        query = SQL("SELECT to_jsonb(t.*)::text FROM {} t WHERE {} = {}").format(
            Identifier(partition["schema"], partition["name"]),
            Identifier(routing_map["key_column"]), key)
        for [row] in shard.execute(query):
            print(row)


if __name__ == "__main__":
    main(*sys.argv[1:])
