"""Whole commands of this checkout and of another, in turn, each with an empty compilation cache.

    git archive 0f0fbe4 --prefix release/ | tar -x
    python benchmarks/against_release.py release [TASK.py ...]

Each figure is the median of seeds 0, 1 and 2. A generation is the median of generations 20 to 60 of a default run.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE, SEEDS = Path(__file__).resolve().parents[1], (0, 1, 2)


def run(checkout: Path, seed: int, *arguments: str, until: int | None = None) -> tuple[float, list[dict]]:
    """The seconds until the command ends, or has logged generation `until`, and its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "neuroevo", "run", *arguments, "--seed", str(seed), "--out", "run", "--quiet"]
        environment = os.environ | {"PYTHONPATH": str(checkout), "NEUROEVO_CACHE": f"{folder}/cache"}
        metrics, began = Path(folder, "run", "metrics.jsonl"), time.perf_counter()
        with subprocess.Popen(command, cwd=folder, env=environment) as process:
            while (
                until and process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= until)
            ):
                time.sleep(0.02)
            if until:
                process.kill()
        seconds = time.perf_counter() - began
        return seconds, [json.loads(line) for line in metrics.read_text().split("\n")[:-1]]


def generation(task: str, checkout: Path, seed: int) -> tuple[float, float]:
    lines = run(checkout, seed, task, until=60)[1][19:60]
    seconds = statistics.median(1 / line["generations_per_second"] for line in lines)
    return seconds, statistics.mean(line["firing_rate"] for line in lines)


def whole(arguments: list[str], until: int | None, checkout: Path, seed: int) -> tuple[float, float]:
    seconds, lines = run(checkout, seed, *arguments, until=until)
    return seconds, lines[-1]["firing_rate"]


def compare(title: str, measure, *arguments) -> None:
    pairs = [[measure(*arguments, checkout, seed) for checkout in (RELEASE, HERE)] for seed in SEEDS]
    (before, old_rate), (now, rate) = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*pairs, strict=True)
    )
    print(f"{title}: {before:.4g} s at {old_rate:.1%}, now {now:.4g} s at {rate:.1%}: {before / now:.2f}x", flush=True)


if __name__ == "__main__":
    RELEASE = Path(sys.argv[1]).resolve()
    compare("the first generation of cartpole", whole, ["cartpole"], 1)
    compare("swingup --target 900", whole, ["swingup", "--target", "900"], None)
    for task in ["swingup", *(str(Path(file).resolve()) for file in sys.argv[2:])]:
        compare(f"a generation of {Path(task).name}", generation, task)
