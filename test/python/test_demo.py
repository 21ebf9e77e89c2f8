"""make demo, on its own shop and on files of keys as people save them."""
import os
import subprocess
from pathlib import Path

from support import ROOT, TestCase

KEYS = [f"é{tenant}_%|a\\b\t{n}" for tenant in range(40) for n in range(5)]


class Demo(TestCase):
    def demo(self, content=None, delimiter=""):
        self.database("demo", extension=False).close()
        keys = Path(os.environ["SANDBOX"], "my keys.txt")
        keys.write_bytes(content or b"")
        done = subprocess.run(
            [ROOT / "test/demo/run.sh", "--in-sandbox"], text=True, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PGDATABASE": "demo", "DEMO_DELIMITER": delimiter,
                 "DEMO_KEYS": "" if content is None else str(keys)})
        return done.returncode, done.stdout

    def test_shop(self):
        status, output = self.demo()
        self.assertEqual(status, 0, output)
        self.assertRegex(output, r"prefixroute \| +2000 \| +1.0 \| +1\n")
        self.assertNotIn("Append", output)
        self.assertRegex(output, r"tenant column \| +[\d.]+ \| +[\d.]+\n")
        self.assertIn("hot prefix: Prefix 'acme'", output)

    def test_windows_file(self):
        lines = "\ufeff" + "\r\n".join(KEYS[:9] + ["", "  ", KEYS[0], "bare"] + KEYS[9:])
        status, output = self.demo(lines.encode(), "|")
        self.assertEqual(status, 0, output)
        self.assertEqual(sorted(self.connect("demo").column("TABLE routed")),
                         sorted(KEYS + ["bare"]))
        self.assertRegex(output, r"prefixroute \| +200 \|")

    def test_bad_files(self):
        for content, message in ((b"\n\n", "the file has no keys"), (b"a/1\n", "DELIMITER=/"),
                                 ("é:1".encode("latin-1"), "must be UTF-8"),
                                 ("a:1".encode("utf-16"), "must be UTF-8")):
            status, output = self.demo(content)
            self.assertNotEqual(status, 0)
            self.assertIn(message, output)
