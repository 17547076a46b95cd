"""What a user waits for that is not a generation's work: the help, the first generation, and steps that never run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("neuroevo"))


def seconds_until(text: str, *arguments: str, cache: str = "") -> float:
    began, environment = time.perf_counter(), os.environ | {"NEUROEVO_CACHE": cache}
    with subprocess.Popen(
        [COMMAND, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith(text))
        seconds = time.perf_counter() - began
        process.communicate()
    return seconds


def first_generations() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = "run", "cartpole", "--target", "0", "--out"
        return [seconds_until("generation 1/", *command, f"{folder}/{i}", cache=f"{folder}/cache") for i in range(2)]


def ten_steps(limit: int) -> float:
    import jax

    import neuroevo as ne
    from neuroevo.bench import timing, workloads

    def reset(key):
        world = workloads.hanging(key)
        return (world, 0), workloads.sense(world)

    def step(key, state, action):
        world, reward = workloads.swing(state[0], action[0])
        return (world, state[1] + 1), workloads.sense(world), reward, state[1] == 9

    task = ne.control(reset, step, actions=ne.Continuous(1), steps=limit, episodes=4)
    init, generation = ne.evolution(task, ne.Network(hidden=(64,)), ne.strategy("open_es"))
    state, key = init(jax.random.key(0)), jax.random.key(1)
    return timing.median_seconds(lambda: generation(key, state), 9)


if __name__ == "__main__":
    print(f"--help: {statistics.median(seconds_until('usage', '--help') for _ in range(5)):.2f} s")
    cold, warm = map(statistics.median, zip(*(first_generations() for _ in range(3)), strict=True))
    print(f"cartpole's first generation: {cold:.1f} s cold, {warm:.1f} s warm")
    for limit in (10, 100_000):
        print(f"episodes of 10 steps under a limit of {limit:,}: {1e3 * ten_steps(limit):.2f} ms a generation")
