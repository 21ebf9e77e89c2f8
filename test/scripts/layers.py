"""Fails if a part of src/ uses one that is beside or above it, in C or in SQL.

C is judged by its #include lines, and both languages by the SQL objects that they name.
"""
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2] / "src"

# From the bottom up.  "" is src/ itself.
LAYERS = [["common"], ["rule"], ["table"], ["unique"],
          ["planner", "move", "feed", "report"], ["bind", "shard", "advice"],
          ["", "extension"]]
LEVEL = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}

COMMENT = re.compile(r"/\*.*?\*/|(?:^|\s)--[^\n]*", re.S)
DEFINITION = re.compile(
    r"^CREATE (?:OR REPLACE |UNLOGGED )?(?:FUNCTION|PROCEDURE|VIEW|TYPE|TABLE|SEQUENCE) "
    r"prefixroute\.(\w+)", re.M)
# A string may name any public call, for the user or for another server to run.
STRING = {".sql": re.compile(r"'(?:[^']|'')*'|\$query\$.*?\$query\$", re.S),
          ".c": re.compile(r'"(?:[^"\\\n]|\\.)*"')}


def folder_of(path: Path) -> str:
    parts = path.relative_to(SOURCE).parts
    return parts[0] if len(parts) > 1 else ""


def names_used(path: Path, code: str) -> set[str]:
    bare = STRING.get(path.suffix, STRING[".c"]).sub("", code)
    return {*re.findall(r"prefixroute\.(_\w+)", code), *re.findall(r"prefixroute\.(\w+)", bare)}


def main() -> int:
    files = {path: COMMENT.sub("", path.read_text()) for path in sorted(SOURCE.rglob("*"))
             if path.suffix in (".c", ".h", ".sql")}
    faults = [f"{path}: its folder is in no layer" for path in files
              if folder_of(path) not in LEVEL]
    homes = {name: path for path, code in files.items() for name in DEFINITION.findall(code)}
    symbols = {symbol: path for path, code in files.items()
               for symbol in re.findall(r"^PG_FUNCTION_INFO_V1\((\w+)\)", code, re.M)}
    for path, code in files.items() if not faults else []:
        uses = {name: homes[name] for name in names_used(path, code) if name in homes}
        uses |= {name: SOURCE / name for name in re.findall(r'#include "(.*)"', code)
                 if SOURCE / name in files}
        uses |= {name: symbols[name] for name in re.findall(r"'MODULE_PATHNAME', '(\w+)'", code)
                 if name in symbols}
        own = folder_of(path)
        faults += [f"src/{path.relative_to(SOURCE)} uses {name}, of src/{folder_of(home)}"
                   for name, home in sorted(uses.items())
                   if folder_of(home) != own and LEVEL[folder_of(home)] >= LEVEL[own]
                   and LEVEL[own] < len(LAYERS) - 1]
    print(*faults, sep="\n", end="\n" if faults else "")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
