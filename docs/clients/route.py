"""Sends a key straight to its partition, with the map from prefixroute.routing_map().

Usage: route.py TABLE [KEY...], with the PG* variables set for the coordinator.
With no KEY, it reads one from each line of its input.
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


class Reader:
    def __init__(self, table):
        self.table = table
        self.fetch_map()

    def fetch_map(self):
        with psycopg.connect() as coordinator:
            [self.map] = coordinator.execute(
                "SELECT prefixroute.routing_map(%s)", [self.table]).fetchone()
        self.router = Router(self.map)

    def read_by_map(self, key):
        # On a shard, name the partition: the table there has no rows for a tenant that has left.
        # On the coordinator, name the table, which finds the row wherever it is.
        partition = self.router.partition(key)
        source = (Identifier(partition["schema"], partition["name"]) if partition["server"]
                  else SQL(self.map["table"]))
        with psycopg.connect(**self.map["servers"].get(partition["server"], {})) as server:
            query = SQL("SELECT to_jsonb(t.*)::text FROM {} t WHERE {} = {}").format(
                source, Identifier(self.map["key_column"]), key)
            return [row for [row] in server.execute(query)]

    def read(self, key):
        try:
            return self.read_by_map(key)
        except (psycopg.errors.UndefinedTable, psycopg.OperationalError):
            # The partition has moved, or its server has been drained and is gone.
            self.fetch_map()
            return self.read_by_map(key)


def main(table, *keys):
    reader = Reader(table)
    for key in keys or (line.rstrip("\n") for line in sys.stdin):
        for row in reader.read(key):
            print(row, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
