"""Resident memory over 20,000 generations (Linux). The task is tiny, so the loop around it is most of the work."""

import os
import tempfile
from pathlib import Path

import neuroevo as ne

TINY = Path(__file__).resolve().parents[3] / "tests" / "fixtures" / "tiny.py"


def watch(report):
    if report.generation == 100 or report.generation % 2000 == 0:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        print(f"generation {report.generation:>6}: {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:  # here, since /tmp may be in memory
        often = {"validate_every": 10, "checkpoint_seconds": 1}
        ne.evolve(str(TINY), generations=20_000, out=folder, quiet=True, callback=watch, **often)
