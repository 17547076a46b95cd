"""What a sweep of 4 sigmas by 3 seeds on cartpole takes beyond its runs, beside what one run takes beyond itself.

Nothing is compiled beforehand. With `--kill` it also kills a sweep half way, and resumes it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SWEEP = "sweep cartpole --vary strategy.sigma 0.1 0.2 0.4 0.8 --seeds 0 1 2"
ENVIRONMENT = os.environ | {"NEUROEVO_CACHE": ""}


def command(words: str, out: Path) -> list[str]:
    return [sys.executable, "-m", "neuroevo", *words.split(), "--out", str(out)]


def timed(words: str, out: Path) -> tuple[float, float, str]:
    """Wall time, processor time, and what it printed."""
    began, before = time.perf_counter(), os.times()
    printed = subprocess.run(command(words, out), env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - began, sum(os.times()[2:4]) - sum(before[2:4]), printed


def in_generations(run: Path) -> float:
    """From the start of the first to the end of the last, with their validations and logs."""
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    return lines[-1]["seconds"] - lines[0]["seconds"] + 1 / lines[0]["generations_per_second"]


def after_generations(run: Path) -> float:
    """The champion's test and pictures."""
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return json.loads((run / "result.json").read_text())["seconds"] - last["seconds"]


def report(name: str, words: str, out: Path) -> str:
    wall, processor, printed = timed(words, out)
    runs = [path.parent for path in out.rglob("result.json")]
    generations, ends = sum(map(in_generations, runs)), sum(map(after_generations, runs))
    print(
        f"{name}: {wall:.1f} s ({processor:.1f} s of processor time) = {generations:.1f} s in generations"
        f" + {ends:.1f} s for tests and pictures + {wall - generations - ends:.1f} s to start"
    )
    return printed


def killed_and_resumed(out: Path) -> str:
    with subprocess.Popen(command(SWEEP, out), env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        while len(list(out.glob("*/*/checkpoint.npz"))) < 7 and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    print(f"killed with {len(list(out.rglob('result.json')))} of 12 runs finished")
    return timed(SWEEP, out)[2]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        report("one run", "run cartpole", Path(name, "one"))
        table = report("12 runs", SWEEP, Path(name, "sweep")).split("\n\n")[1]
        print(table)
        if "--kill" in sys.argv:
            again = killed_and_resumed(Path(name, "killed")).split("\n\n")[1]
            print("the same table" if again == table else f"another table:\n{again}")
            sys.exit(again != table)
