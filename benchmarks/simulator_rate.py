"""A run's rate of simulator steps, beside the rate at which the bare simulators step on all cores.

    python benchmarks/simulator_rate.py LunarLander-v3 [--init RUN] [--generations 20]
    python benchmarks/simulator_rate.py configs/swimmer.toml --generations 6

The two take turns, a generation each, so that they see the same machine. What a step costs depends on the state, so
the bare loop plays actions that the run's policy has just played. It does nothing else: one process for each core,
`gymnasium.make`, `reset` and `step`. The run's rate is the `steps_per_second` that it logs, which includes ask and
tell. With --cpu the rates are per second of processor time, which means more on a busy machine but hides idling.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

RECORDED = 4  # episodes whose actions the bare loop plays
_env = None


def bare(name, episodes, seconds):
    """Steps for that long. Returns the steps, and the wall time and processor time that they took."""
    global _env
    _env = _env or gymnasium.make(name)
    steps, began, used = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() - began < seconds:
        for seed, actions in episodes:
            _env.reset(seed=seed)
            for action in actions:
                _env.step(action)
            steps += len(actions)
    return steps, time.perf_counter() - began, time.process_time() - used


def processor_seconds(pool):
    """Of this process and its workers. It reads Linux's scheduler statistics."""
    paths = [path for worker in pool._workers for path in Path(f"/proc/{worker.process.pid}/task").glob("*/schedstat")]
    return time.process_time() + sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def main():
    import neuroevo as ne
    from neuroevo.engine.resolution import make_task
    from neuroevo.problems.simulators.simulator import seeds
    from neuroevo.runs import config

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env", help="an id of Gymnasium's, or a config")
    parser.add_argument("--init", help="a run to start from, for the episodes of a trained policy")
    parser.add_argument("--generations", type=int, default=20)
    parser.add_argument("--cpu", action="store_true")
    flags = parser.parse_args()

    given = {"task": {"name": "gymnasium", "env": flags.env}, "network": {}, "strategy": {}}
    given = config.load(Path(flags.env)) if flags.env.endswith(".toml") else given
    task, name = make_task(given.pop("task")), flags.env if not flags.env.endswith(".toml") else None
    name = name or task._origin.settings["env"]
    given |= {"generations": flags.generations, "init": flags.init, "validation_episodes": 2, "test_episodes": 2}
    workers, ours, theirs, used = task.simulator.workers, [], [], []

    def take_turn(report):
        line = report.metrics
        seconds = 1 / line["generations_per_second"]
        if used:  # the first generation may compile
            spent = processor_seconds(workers) - used.pop() if flags.cpu else 0.0
            ours.append((line["steps_per_second"] * seconds, spent / workers.size if flags.cpu else seconds))
        keys = [np.uint32([0, line["generation"] * RECORDED + i]) for i in range(RECORDED)]
        played = [(int(seeds(key, 0)[0]), ne.rollout(report.policy, task, int(key[1])).actions) for key in keys]
        played = [(seed, actions.tolist() if actions.ndim == 1 else list(actions)) for seed, actions in played]
        found = np.array(others.starmap(bare, [(name, played, seconds / 2)] * workers.size, chunksize=1))
        if ours:
            theirs.append((found[:, 0] / found[:, 2 if flags.cpu else 1]).sum())
        used.append(processor_seconds(workers) if flags.cpu else 0.0)

    with multiprocessing.get_context("spawn").Pool(workers.size) as others, tempfile.TemporaryDirectory() as folder:
        ne.evolve(task, out=Path(folder, "run"), quiet=True, callback=take_turn, **given)
    steps, seconds = np.array(ours).T
    rate, bare_rate = steps.sum() / seconds.sum(), steps.sum() / (steps / theirs).sum()
    print(f"{name}, {workers.size} workers: {rate:,.0f} steps a second, bare {bare_rate:,.0f}: {rate / bare_rate:.0%}")


if __name__ == "__main__":
    main()
