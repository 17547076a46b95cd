"""What the report measures, the most valuable first. Making the list does not start JAX."""

import itertools
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax

import neuroevo as ne
from neuroevo.bench import blocks, generations, indrnn, parity, plain, workloads
from neuroevo.bench.timing import Effort
from neuroevo.bench.workloads import WORKLOADS, Workload

EFFORT = Effort(calls=3, seconds=0.2)
MIDDLE, LARGEST = 2048, 16_384  # populations, beside each workload's own
FIRST_KINDS = 4  # of kernel, which are checked before anything is timed
RUNS = {"swingup": 900.0, "yinyang": 0.97}  # each with a validation score to time the way to
RUN_MINUTES = 1.25  # after which a run stops by itself, and still has a score


class Machine(NamedTuple):
    """What only a process that holds the device can tell."""

    description: str
    rehearsal: bool  # a CPU, where the kernels are interpreted and every size is small
    blocks: Mapping[str, list[str]]  # for each workload, the back ends with other block shapes
    indrnn: list[str]


class Case(NamedTuple):
    path: tuple[str, ...]  # the report's section, then what tells it from the others there
    call: Callable[[], Any]
    pallas: bool = False  # whether it runs a pallas kernel
    shares: int = 1  # of the time budget: about one for each program that it compiles

    @property
    def name(self) -> str:
        return "/".join(self.path)


class Trained(NamedTuple):
    """A default run."""

    result: Mapping[str, Any]  # result.json
    start_seconds: float  # until the end of the first generation
    goal: float
    goal_seconds: float | None  # from then until validation first reached the goal


def _small(shape: Workload) -> Workload:
    return Workload(4, min(shape.batch, 8), 6, min(shape.ticks, 2), min(shape.inputs, 32), 16, min(shape.outputs, 3))


def examine() -> Machine:
    rehearsal = jax.default_backend() == "cpu"
    shapes = {name: _small(shape) if rehearsal else shape for name, shape in WORKLOADS.items()}
    return Machine(
        f"{jax.device_count()} x {jax.devices()[0].device_kind}; neuroevo {ne.__version__}, JAX {jax.__version__}, "
        f"Python {platform.python_version()}",
        rehearsal,
        {
            name: blocks.backends(shape.hidden, shape.batch, episodes=shape.closed_loop)[1:]
            for name, shape in shapes.items()
        },
        indrnn.methods(),
    )


def train(task: str, options: Mapping[str, Any]) -> Trained:
    with tempfile.TemporaryDirectory() as folder:
        run = ne.evolve(task, out=folder, quiet=True, minutes=RUN_MINUTES, **options)
        history = run.history
    assert run.result is not None
    workloads.warn_if_stepwise(ne.task(task), run.policy.network, run.result["backend"])
    start, goal = history[0]["seconds"], RUNS[task]
    reached = (line["seconds"] - start for line in history if (line.get("validation_score") or 0.0) >= goal)
    return Trained(run.result, start, goal, next(reached, None))


def _parity(kind: str, shape: Workload) -> parity.Parity:
    return parity.check(parity.KINDS[kind], shape, "pallas")


def plan(machine: Machine) -> list[Case]:
    """Every case, in an order that leaves no section empty if time runs out."""
    shapes = {name: _small(shape) if machine.rehearsal else shape for name, shape in WORKLOADS.items()}
    middle, largest = (8, 16) if machine.rehearsal else (MIDDLE, LARGEST)

    def speeds(population: int | None, strategy: str, *backends: str) -> Iterator[Case]:
        for (name, shape), backend in itertools.product(shapes.items(), backends):
            shape = shape._replace(population=population or shape.population)
            path = "speed", name, str(shape.population)
            if backend == "baseline":
                yield Case((*path, backend), partial(plain.measure, shape, EFFORT))
            else:
                call = partial(generations.first_generation, shape, strategy, backend, EFFORT)
                yield Case((*path, backend, strategy), call, pallas=backend == "pallas")

    def block_shape(name: str, backend: str) -> Case:
        call = partial(generations.first_generation, shapes[name], "open_es", backend, EFFORT)
        return Case(("blocks", name, str(shapes[name].population), backend), call, pallas=True)

    parities = [
        Case(("parity", name), partial(_parity, name, shapes[kind.workload]), pallas=True, shares=2)
        for name, kind in parity.KINDS.items()
    ]
    short = {"generations": 2, "validation_episodes": 2, "test_episodes": 2} if machine.rehearsal else {}
    runs = [Case(("run", task), partial(train, task, short), pallas=True, shares=3) for task in RUNS]
    steps = 8 if machine.rehearsal else indrnn.STEPS
    recurrences = [
        Case(("indrnn", method), partial(indrnn.measure, method, steps, EFFORT), pallas=method.startswith("pallas"))
        for method in machine.indrnn
    ]
    slow_to_compile = [case for case in recurrences if case.name == "indrnn/unrolled"]
    each_workload = ([block_shape(name, backend) for backend in machine.blocks[name]] for name in shapes)
    in_turn = [case for cases in itertools.zip_longest(*each_workload) for case in cases if case]
    return [
        *parities[:FIRST_KINDS],
        *speeds(None, "open_es", "pallas", "baseline", "xla"),
        *runs,
        *(case for case in recurrences if case not in slow_to_compile),
        *speeds(largest, "open_es", "pallas", "baseline"),
        *parities[FIRST_KINDS:],
        *in_turn[: 2 * len(shapes)],
        *speeds(largest, "open_es", "xla"),
        *speeds(largest, "low_rank_es", "pallas"),
        *slow_to_compile,
        *in_turn[2 * len(shapes) :],
        *speeds(middle, "open_es", "pallas", "baseline", "xla"),
    ]
