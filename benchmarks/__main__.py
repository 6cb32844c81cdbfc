import argparse
import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from benchmarks.measures import MEASURES, Bench, Unavailable

_NEW_NETWORK = 0x40000000


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MEASURES))
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := {*arguments.names} - {*MEASURES}:
        parser.error(f"no such measure: {', '.join(unknown)}")
    # Where rights allow: only loopback, and no DNS.
    if ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    python = platform.python_version()
    print(f"{os.cpu_count()} cores, Python {python}, median of {arguments.runs}\n")
    print("| Measure | Runs on | Ours | Baseline | Ratio | Goal |\n|---|---|---|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for name in arguments.names or MEASURES:
            measure = MEASURES[name]
            try:
                pairs = [measure.take(bench) for _ in range(min(arguments.runs, measure.most_runs))]
            except Unavailable as reason:
                print(f"| {name} | not run: {reason} | | | | |", flush=True)
                continue
            ours, baseline = (median(side) for side in zip(*pairs, strict=True))
            over = measure.goal is not None and ours / baseline > measure.goal
            missed |= over
            print(
                f"| {name} | {measure.runs_on} | {ours:.4g}{measure.unit} | "
                f"{baseline:.4g}{measure.unit} "
                f"| {ours / baseline:.3g} | {measure.goal or ''}{' (missed)' * over} |",
                flush=True,
            )
        bench.shell.close()
    return int(missed)


sys.exit(main())
