"""Measures rivals in turns within one run, and reports medians and ratios as Markdown."""
import os
import re
import statistics
import threading
import time
from pathlib import Path

from support import run

SANDBOX = Path(os.environ["SANDBOX"])
ROUNDS = int(os.environ.get("ROUNDS", 9))


def interleave(rivals, rounds=ROUNDS):
    """Calls each of {name: function} once a round, in rotating order; returns {name: results}."""
    names = list(rivals)
    samples = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names):] + names[:turn % len(names)]:
            samples[name].append(rivals[name]())
    return samples


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def throughput(database, script, protocol="simple", settings=""):
    """Transactions a second of one pgbench client, once its caches are warm."""
    (SANDBOX / "script.sql").write_text(script + "\n")
    run("pgbench", "--no-vacuum", "--time=1", "--protocol", protocol, "--random-seed=1", "--log",
        "--log-prefix", SANDBOX / "latency", "--file", SANDBOX / "script.sql", database,
        env={**os.environ, "PGOPTIONS": settings})
    log = next(SANDBOX.glob("latency.*"))
    latencies = [int(line.split()[2]) for line in log.read_text().splitlines()]
    log.unlink()
    return 1e6 / statistics.mean(latencies[len(latencies) // 3:])


def private_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024


def peak_megabytes(session, function):
    """How far the backend's private memory rises while the function runs."""
    pid = session.value("SELECT pg_backend_pid()")
    seen = [private_megabytes(pid)]
    finished = threading.Event()

    def watch():
        while not finished.wait(0.01):
            seen.append(private_megabytes(pid))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        function()
    finally:
        finished.set()
        watcher.join()
    return max(seen) - seen[0]


def number(value):
    if abs(value) >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.3f}" if abs(value) < 2 else f"{value:#.3g}"


def with_spread(values):
    """The median, and the quartiles if there are several values."""
    middle = number(statistics.median(values))
    if len(values) < 3:
        return middle
    low, _, high = statistics.quantiles(values, method="inclusive")
    return f"{middle} ({number(low)}–{number(high)})"


class Report:
    def __init__(self):
        self.lines = []
        self.verdicts = []
        self.charted = {}

    def write(self, *lines):
        self.lines += lines
        print(*lines, sep="\n", flush=True)

    def table(self, title, rows):
        """Rows are {label: {column: a number, text, or a list of samples}}."""
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))

        def cell(value):
            if isinstance(value, str):
                return value
            return with_spread(value if isinstance(value, list) else [value])

        self.write("", f"### {title}", "", "| | " + " | ".join(columns) + " |",
                   "|---" + "|--:" * len(columns) + "|",
                   *(f"| {label} | " + " | ".join(cell(row.get(c, "")) for c in columns) + " |"
                     for label, row in rows.items()))

    def target(self, work, ours, theirs, at_least=None, at_most=None):
        """Judges ours / theirs, taken round by round."""
        ratios = [a / b for a, b in zip(ours, theirs)]
        ratio = statistics.median(ratios)
        met = ratio >= at_least if at_most is None else ratio <= at_most
        self.verdicts.append((work, {
            "ratio": ratios, "target": f"≥ {at_least}" if at_most is None else f"≤ {at_most}",
            "met": "yes" if met else "**no**"}))

    def chart(self, work, speeds):
        """Adds {layout: samples}, where more is better, to the chart."""
        self.charted[work] = {name: statistics.median(values) for name, values in speeds.items()}
