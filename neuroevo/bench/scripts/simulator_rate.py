"""A run's rate of simulator steps, beside the rate at which the bare simulators step on all cores.

    python -m neuroevo.bench.scripts.simulator_rate LunarLander-v3 [--init RUN] [--generations 20]
    python -m neuroevo.bench.scripts.simulator_rate configs/swimmer.toml --generations 6

The two take turns, a generation each, so that they see the same machine. What a step costs depends on the state, so
the bare loop plays the very actions of that generation's episodes. It does nothing else: one process for each core,
`gymnasium.make`, `reset` and `step`, and no waiting for the others. The run's rate is the `steps_per_second` that it
logs, which includes ask, tell and idle workers. With --cpu the rates are per second of processor time, which means
more on a busy machine but hides idling.
"""

import argparse
import functools
import multiprocessing
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

made = functools.cache(gymnasium.make)


def bare(name, episodes):
    """Returns the steps, and the wall time and processor time that they took."""
    env = made(name)
    episodes = [(seed, rows[:, 0].astype(int).tolist() if whole else list(rows)) for seed, rows, whole in episodes]
    began, used = time.perf_counter(), time.process_time()
    for seed, actions in episodes:
        env.reset(seed=seed)
        for action in actions:
            env.step(action)
    return sum(len(actions) for _, actions in episodes), time.perf_counter() - began, time.process_time() - used


def processor_seconds(pool):
    """Of this process and its workers, from Linux's scheduler statistics."""
    paths = [path for worker in pool._workers for path in Path(f"/proc/{worker.process.pid}/task").glob("*/schedstat")]
    return time.process_time() + sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def main():
    import neuroevo as ne
    from neuroevo.engine.resolution import make_task
    from neuroevo.runs import config

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env", help="an id of Gymnasium's with a Discrete or Box action space, or a config")
    parser.add_argument("--init", help="a run to start from, for the episodes of a trained policy")
    parser.add_argument("--generations", type=int, default=20)
    parser.add_argument("--cpu", action="store_true")
    flags = parser.parse_args()

    given = {"task": {"name": "gymnasium", "env": flags.env}}
    given = config.load(Path(flags.env)) if flags.env.endswith(".toml") else given
    name, task = given["task"]["env"], make_task(given.pop("task"))
    given |= {"generations": flags.generations, "init": flags.init, "validate_every": 10**6}
    given |= {"validation_episodes": 2, "test_episodes": 2}
    workers, whole = task.simulator.workers, isinstance(task.decoding.actions, ne.Discrete)
    serve, requests, rows, used = workers.map, [], [], [0.0]

    def noting(asked):
        requests.clear()
        return serve(requests.append(request) or request for request in asked)

    def take_turn(report):
        seconds = 1 / report.metrics["generations_per_second"]
        steps = report.metrics["steps_per_second"] * seconds
        if flags.cpu:
            seconds = (processor_seconds(workers) - used[0]) / workers.size
        recorded = serve([request._replace(method="record") for request in requests])
        episodes = [(int(x.arguments[2][0]), y.actions, whole) for x, y in zip(requests, recorded, strict=True)]
        shares = [(name, episodes[i :: workers.size]) for i in range(workers.size)]
        found = np.array(others.starmap(bare, shares, chunksize=1)).sum(0)
        assert found[0] == round(steps)
        if report.generation > 2:  # before that, processes are still warming up
            rows.append((steps, seconds, found[2 if flags.cpu else 1] / workers.size))
        used[0] = processor_seconds(workers) if flags.cpu else 0.0

    workers.map = noting
    with multiprocessing.get_context("spawn").Pool(workers.size) as others, tempfile.TemporaryDirectory() as folder:
        ne.evolve(task, out=Path(folder, "run"), quiet=True, callback=take_turn, **given)
    steps, ours, theirs = np.sum(rows, axis=0)
    print(f"{name}, {workers.size} workers: {steps / ours:,.0f} steps a second", end="")
    print(f", bare {steps / theirs:,.0f}: {theirs / ours:.0%}")


if __name__ == "__main__":
    main()
