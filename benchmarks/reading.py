"""The CPU time and peak memory of reading a file of each form, and one ten times as long.

python -m benchmarks.reading [--rows 5000]
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.data.formats import WRITERS

FORMS = ("commas.csv", "lines.jsonl", "list.json", "rows.parquet", "book.xlsx", "book.xls", "book.ods", "saved")
# A first small file pays for the imports. Memory is the rise in the peak after it, which Linux reports in kB.
MEASURE = """
import re, sys, time
from tenor.data.examples import read_examples

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

read_examples(sys.argv[1])
start, before = time.process_time(), peak()
read_examples(sys.argv[2])
print(time.process_time() - start, peak() / 1000, (peak() - before) / 1000)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    count, draw = parser.parse_args().rows, random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=5)) for _ in range(5000)]
    rows = [{"text": " ".join(draw.choices(words, k=30)), "label": "ab"[n % 2]} for n in range(10 * count)]
    print(f"| Form | {count:,} rows | {10 * count:,} rows |\n| --- | --- | --- |")
    with TemporaryDirectory() as folder:
        for form in FORMS:
            if form.endswith(".xls") and len(rows) >= 65_536:
                continue
            paths = {size: Path(folder, f"{size}-{form}") for size in (10, count, 10 * count)}
            for size, path in paths.items():
                WRITERS[form](path, rows[:size])
            cells = []
            for size in (count, 10 * count):
                output = subprocess.check_output(
                    [sys.executable, "-c", MEASURE, paths[10], paths[size]], stderr=subprocess.DEVNULL
                )
                cells.append("{:.2f} s, {:.0f} MB (+{:.1f})".format(*map(float, output.split())))
            print(f"| {form} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
