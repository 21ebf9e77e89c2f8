"""make bench [PARTS="reads load ..."]: each part is a module here with a measure(report)."""
import importlib
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

import chart  # noqa: E402
from harness import Report  # noqa: E402
from support import Server  # noqa: E402

PARTS = ["reads", "binding", "load", "joins", "shapes", "planning", "instructions", "growth",
         "reports", "moves", "moves_live", "unique", "feed", "shard_moves", "shard_queries"]
RESULTS = Path("results")


def main(parts):
    if not set(parts) <= set(PARTS):
        sys.exit(f"Unknown part. Choose from: {' '.join(PARTS)}")

    # On one processor, a client and its backend do not wait for each other to wake.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    server = Server()
    server.configure(shared_buffers="6GB", max_wal_size="16GB", checkpoint_timeout="1d",
                     autovacuum="off", jit="off", max_parallel_workers_per_gather=0,
                     max_parallel_maintenance_workers=0, client_min_messages="warning",
                     enable_partitionwise_join="on", enable_partitionwise_aggregate="on")
    server.control("stop")
    server.control("start")

    report = Report()
    report.write(server.connect().value("SELECT version()"))
    for part in parts:
        importlib.import_module(part).measure(report)
    report.table("Targets", dict(report.verdicts))

    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "bench.md").write_text("\n".join(report.lines) + "\n")
    (RESULTS / "bench.svg").write_text(chart.draw(report.charted))
    print(f"\nSaved in {RESULTS}/bench.md and {RESULTS}/bench.svg")


if __name__ == "__main__":
    main([word.lower() for word in sys.argv[1:]] or PARTS)
