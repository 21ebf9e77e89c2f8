"""Runs the tests inside sandbox.sh: all, or those named (such as prune or test_backup)."""
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

from support import ROOT, Server

SANDBOX = Path(os.environ["SANDBOX"])


def run_pg_regress(names):
    """Goes through "make installcheck", so that the target itself is tested."""
    build = SANDBOX / "build"
    for folder in ("sql", "expected", "test"):
        (build / folder).symlink_to(ROOT / folder)
    bindir = os.environ["PATH"].split(os.pathsep)[0]
    command = ["make", "-s", "-C", build, "installcheck", f"bindir={bindir}"]
    if names:
        specs = [name for name in names if (ROOT / f"test/specs/{name}.spec").exists()]
        command += [f"REGRESS=setup {' '.join(name for name in names if name not in specs)}",
                    f"ISOLATION={' '.join(specs)}"]
    done = subprocess.run(command, env={**os.environ, "MAKEFLAGS": ""}, text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = re.findall(r"^(?:test \S+ +\.\.\. |ok \d|not ok \d).*", done.stdout, re.M)
    failed = sum("FAILED" in line or line.startswith("not ok") for line in lines)
    print(done.stdout if done.returncode else "\n".join(lines), flush=True)
    for diffs in build.glob("**/regression.diffs"):
        print(diffs.read_text(), flush=True)
    return len(lines) - failed, max(failed, int(done.returncode != 0))


def run_unittest(names):
    loader = unittest.defaultTestLoader
    folder = str(ROOT / "test/python")
    suite = loader.loadTestsFromNames(names) if names else loader.discover(folder)
    result = unittest.TextTestRunner(stream=sys.stdout, verbosity=2).run(suite)
    failed = {getattr(test, "test_case", test).id()
              for test, _ in result.failures + result.errors}
    return result.testsRun - len(failed) - len(result.skipped), len(failed)


def main(names):
    python = [name for name in names if name.startswith("test_")]
    regress = [name for name in names if name not in python]
    counts = []
    if regress or not names:
        counts.append(run_pg_regress(regress))
    if python or not names:
        counts.append(run_unittest(python))

    # A backend that crashes, or that Valgrind complains of, may leave no other trace.
    log = (Server().dir / "server.log").read_text(errors="replace")
    faults = re.findall(r"^.*(?:terminated by signal|TRAP:|PANIC:|^==\d+==).*$", log, re.M)
    if faults:
        print("\n".join(faults[:200]))
        counts.append((0, 1))

    passed, failed = map(sum, zip(*counts))
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
