"""This checkout's speed on two cores against another's (Linux). It takes several minutes, and needs a quiet machine.

    python -m neuroevo.bench.scripts.against OTHER [--rounds 2] [--only swingup spikes-128 start]

Each figure is the median of ratios between runs that took turns. A run's time is all that a user waits for between two
generations, with validation and logs, and is divided by the steps that its networks took. Both checkouts get the same
network, population and firing target.

    gain      this checkout on two cores, over the other on two cores
    of both   a run on two cores, over the sum of two runs that have one core each and go at once
    busy      a run on two cores with a busy loop on one of them, over one of those one-core runs
    start     the time until the first generation of `neuroevo run cartpole`, and its end, as shares of the other's
"""

import argparse
import compileall
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[3]
BUSY = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(9999))"  # it cannot outlive this script
# The network beside its size, the firing target, and the generations between which a run is timed.
CASES = {
    "swingup": ({"neuron": "lif", "precision": "float32", "hidden": (32,), "ticks": 2}, 0.1, 50, 150),
    "control-64": ({"neuron": "lif", "precision": "float32"}, 0.1, 10, 60),
    "control-256": ({"neuron": "lif", "precision": "int8"}, 0.1, 10, 40),
    "spikes-128": ({"neuron": "cuba", "precision": "int8"}, 0.04, 10, 30),
    "spikes-700": ({"neuron": "cuba", "precision": "int8"}, 0.04, 10, 30),
}


def serve():
    """For each name on the standard input, makes a run and prints its steps a second and its firing rate."""
    import neuroevo as ne
    from neuroevo.base import devices
    from neuroevo.bench import workloads
    from neuroevo.engine.experiment import Options

    devices.claim_cores()
    tasks = {"swingup": ne.task("swingup")}
    for name in map(str.strip, sys.stdin):
        (network, rate, first, last), shape = CASES[name], workloads.WORKLOADS.get(name)
        if shape:
            network = network | {"hidden": (shape.hidden,), "ticks": shape.ticks}
            tasks[name] = tasks.get(name) or workloads.task(shape)
        network = ne.Network(recurrence="full", tau_spread=1.0, **network)
        strategy = ne.strategy("open_es", population=shape.population if shape else 128)
        options = {"firing_target": rate, "generations": last, "validate_every": 10, "test_episodes": 8, "quiet": True}
        if hasattr(Options, "fit_readout"):  # so that a validation is the same work in both
            options["fit_readout"] = False
        with tempfile.TemporaryDirectory() as folder:
            history = ne.evolve(tasks[name], network, strategy, out=folder, **options).history
        before, lines = history[first - 1], history[first:]
        steps = sum(line["steps_per_second"] / line["generations_per_second"] for line in lines)
        firing = statistics.mean(line["firing_rate"] for line in lines)
        seconds = lines[-1]["seconds"] - before["seconds"]
        print(json.dumps([steps / seconds, seconds / len(lines), firing]), flush=True)


@contextlib.contextmanager
def python(checkout, cores, *arguments, cache=""):
    """A process on these cores that imports this checkout. It is ended with the block."""
    with (
        tempfile.TemporaryDirectory() as elsewhere,
        subprocess.Popen(
            [sys.executable, *arguments],
            cwd=elsewhere,
            env=os.environ | {"PYTHONPATH": str(checkout), "NEUROEVO_CACHE": cache, "PYTHONUNBUFFERED": "1"},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def await_line(process, beginning):
    others = []
    for line in process.stdout:
        if line.startswith(beginning):
            return line
        others.append(line)
    raise SystemExit("".join(others))


def at_once(name, *servers):
    for server in servers:
        print(name, file=server.stdin, flush=True)
    return [json.loads(await_line(server, "[")) for server in servers]


def generations(other, cores, names, rounds):
    program = "-c", f"import runpy; runpy.run_path({str(Path(__file__).resolve())!r})['serve']()"
    with contextlib.ExitStack() as stack:
        places = (HERE, cores), (other, cores), (HERE, cores[:1]), (HERE, cores[1:])
        ours, theirs, *singles = (stack.enter_context(python(*place, *program)) for place in places)
        print(f"{'':12}{'gain':>6}{'of both':>9}{'busy':>6}   ms a generation and firing rate, here and there")
        for name in names:
            rows = []
            for _ in range(rounds):
                (here,), (there,) = at_once(name, ours), at_once(name, theirs)
                both, busy = sum(rate for rate, *_ in at_once(name, *singles)), float("nan")
                if name.startswith("spikes"):
                    with python(HERE, cores[1:], "-c", BUSY):
                        busy = at_once(name, ours)[0][0]
                rows.append([here[0] / there[0], here[0] / both, 2 * busy / both, *here[1:], *there[1:]])
            gain, share, busy, *rest = map(statistics.median, zip(*rows, strict=True))
            each = "   ".join(f"{1e3 * seconds:5.1f} {rate:.3f}" for seconds, rate in (rest[:2], rest[2:]))
            print(f"{name:12}{gain:6.2f}{share:9.0%}{busy:6.2f}   {each}".replace("nan", "   "), flush=True)


def first_generation_and_end(checkout, cores, cache):
    began = time.perf_counter()
    with python(checkout, cores, "-m", "neuroevo", "run", "cartpole", "--out", "run", cache=cache) as process:
        await_line(process, "generation 1/")
        first = time.perf_counter() - began
        process.communicate()  # only a run that ends fills the cache
        return first, time.perf_counter() - began


def starts(other, cores, rounds):
    for checkout in (HERE, other):  # as an installation does
        compileall.compile_dir(checkout / "neuroevo", quiet=1)
    times = {"an empty": [], "a full": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            for pairs in times.values():
                pairs.append(
                    [first_generation_and_end(*side) for side in ((HERE, cores, ours), (other, cores, theirs))]
                )
    for kind, pairs in times.items():
        for i, part in enumerate(("start", "whole run")):
            here, there = (statistics.median(side[i] for side in sides) for sides in zip(*pairs, strict=True))
            share = statistics.median(a[i] / b[i] for a, b in pairs)
            print(f"{part} with {kind} cache: {share:.2f}   {here:.1f} s here, {there:.1f} s there")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the folder of another checkout")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "start"], default=[*CASES, "start"])
    given, two = parser.parse_args(), sorted(os.sched_getaffinity(0))[:2]
    if len(two) < 2 or not (given.other / "neuroevo").is_dir():
        parser.error("it needs two cores, and a folder that holds the package neuroevo.")
    if names := [name for name in given.only if name in CASES]:
        generations(given.other.resolve(), two, names, given.rounds)
    if "start" in given.only:
        starts(given.other.resolve(), two, given.rounds)
