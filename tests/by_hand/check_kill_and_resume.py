"""Kills a run with SIGKILL at random moments, resumes it each time, and compares it with one that was left alone.

python tests/by_hand/check_kill_and_resume.py --kills 50
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

TASK = Path(__file__).resolve().parents[1] / "fixtures" / "tiny.py"
CLOCKED = ("seconds", "generations_per_second", "steps_per_second")
GENERATIONS_A_KILL = 10


def command(*arguments: str) -> None:
    from neuroevo import cli

    sys.argv[1:] = [*arguments, "--quiet"]
    sys.exit(cli.main())


def logged(folder: Path) -> int:
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def outcome(folder: Path) -> Any:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    history = [{name: value for name, value in line.items() if name not in CLOCKED} for line in lines]
    return (folder / "policy.npz").read_bytes(), history, json.loads((folder / "result.json").read_text())["test_score"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    own, flags = parser.parse_known_args()  # the rest go to `neuroevo run`
    # Each start is a fork of a process that has imported JAX and has not started it, which saves seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["neuroevo.cli.run", "optax", "flax.linen"])
    chance, moments = random.Random(own.seed), Counter[str]()
    generations = GENERATIONS_A_KILL * (own.kills + 5)

    def start(*arguments: Any) -> Any:
        process = context.Process(target=command, args=tuple(map(str, arguments)))
        process.start()
        return process

    def finish(process: Any) -> None:
        process.join()
        assert process.exitcode == 0, f"a run ended with status {process.exitcode}"

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/cache")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        alone, killed = Path(scratch, "alone"), Path(scratch, "killed")
        run = ["run", TASK, "--generations", generations, *flags, "--out"]
        finish(start(*run, alone))
        process = start(*run, killed, "--checkpoint-seconds", 0)
        for kill in range(own.kills):
            if kill % 10 == 9:
                time.sleep(chance.uniform(0, 2))
                moment = "while starting"
            else:
                goal = max(logged(killed) + 1, GENERATIONS_A_KILL * kill + chance.randrange(GENERATIONS_A_KILL))
                while logged(killed) < goal and process.is_alive():
                    time.sleep(0.002)
                time.sleep(chance.uniform(0, 0.015))
                moment = "while training"
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL, f"the run ended by itself, with status {process.exitcode}"
            torn = any(killed.glob(".*.partial")) and moment == "while training"
            moments["with a file half saved" if torn else moment] += 1
            process = start("resume", killed)
        finish(process)
        same = outcome(alone) == outcome(killed)
    print(f"{own.kills} kills in {generations} generations: {', '.join(f'{n} {x}' for x, n in moments.items())}")
    print(f"policy.npz, the history and the test score are {'the same, bit for bit' if same else 'DIFFERENT'}")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
