"""What the loop around the generation step costs, in time and in memory. Other flags go to `neuroevo run`.

python benchmarks/run_costs.py time       # the share of a default swing-up run in checkpoints and logs
python benchmarks/run_costs.py memory     # resident memory over 20,000 generations (Linux)
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from neuroevo import cli
from neuroevo.base import cache

TINY = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "tiny.py"


def run(*arguments: str) -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:  # here, since /tmp may be no disk
        sys.argv[1:] = ["run", *arguments, "--out", folder]
        if status := cli.main():
            sys.exit(status)


def shares(flags: list[str]) -> None:
    from neuroevo.runs.loop import Training
    from neuroevo.runs.reporting import Reporter

    seconds, stack = Counter[str](), []

    def clock(owner: Any, name: str, account: str) -> None:
        """Books a function's time, less that of the clocked functions which it calls."""
        function = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            stack.append(0.0)
            try:
                return function(*arguments)
            finally:
                spent = time.perf_counter() - began
                seconds[account] += spent - stack.pop()  # type: ignore[assignment]
                if stack:
                    stack[-1] += spent

        setattr(owner, name, timed)

    for name in ("open", "conclude", "finish"):
        clock(Training, name, "logs")
    clock(Training, "save", "checkpoints")
    clock(Training, "score", "validation and test")
    clock(Training, "step", "generations")
    clock(Reporter, "draw", "TensorBoard's pictures")
    run("swingup", *flags)
    total = time.monotonic() - cli.BEGAN
    for name, spent in [*seconds.most_common(), ("start-up", total - seconds.total())]:
        print(f"{name:<24}{spent:8.2f} s {spent / total:7.2%}")


def memory(flags: list[str]) -> None:
    from neuroevo.runs.loop import Training

    record = Training.record

    def watched(self: Any, after: Any, line: dict[str, Any]) -> None:
        record(self, after, line)
        if line["generation"] == 100 or line["generation"] % 2000 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"generation {line['generation']:>6}: {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.1f} MB", flush=True)

    Training.record = watched  # type: ignore[method-assign]
    run(str(TINY), "--generations", "20000", "--validate-every", "10", "--checkpoint-seconds", "1", "--quiet", *flags)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("time", "memory"))
    own, rest = parser.parse_known_args()
    cache.turn_on()  # as the command does
    (shares if own.what == "time" else memory)(rest)
