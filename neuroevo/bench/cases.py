"""What the report measures, the most valuable first. Making the list does not start JAX."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from platform import python_version
from typing import Any, Literal, NamedTuple

import jax

import neuroevo as ne
from neuroevo.base.machine import cores
from neuroevo.bench import baseline, indrnn, parity, timing, workloads
from neuroevo.bench.timing import Effort
from neuroevo.bench.workloads import WORKLOADS, Workload
from neuroevo.kernels.pallas import mosaic

EFFORT = Effort(calls=3, seconds=0.2)
MIDDLE, LARGEST = 2048, 16_384  # populations, beside each workload's own
RUNS = {"swingup": 900.0, "yinyang": 0.97}  # each with a validation score to time the way to
RUN_MINUTES = 1.25  # after which a run stops by itself, and still has a score
MOST_WORKERS = 8  # Each takes two cores, and about half a gigabyte of the GPU before it holds any array.

# "untimed" cases run side by side. "timed" ones compile side by side, and are then timed one at a time.
# Those that need the whole memory, or that time their own compiling, run "alone".
Mode = Literal["untimed", "timed", "alone"]


class Machine(NamedTuple):
    """What only a process that holds the device can tell."""

    description: str
    platform: str
    workers: int  # the processes that may use the device at once
    kernel: str  # the back end under a name that allows only the preferred kernel
    blocks: Mapping[str, list[str]]  # for each workload, the back ends with other block shapes, or another kernel
    indrnn: list[str]

    @property
    def rehearsal(self) -> bool:
        """On a CPU the kernels are interpreted, and every size is small."""
        return self.platform == "cpu"


class Case(NamedTuple):
    path: tuple[str, ...]  # the report's section, then what tells it from the others there
    call: Callable[[], Any]  # gives the result, or a `Timer`
    mode: Mode
    pallas: bool  # whether it runs a pallas kernel

    @property
    def name(self) -> str:
        return "/".join(self.path)


class Trained(NamedTuple):
    """A default run."""

    result: Mapping[str, Any]  # result.json
    start_seconds: float  # until the end of the first generation
    goal: float
    goal_seconds: float | None  # from then until validation first reached the goal


def _shapes(platform: str) -> dict[str, Workload]:
    def small(shape: Workload) -> Workload:
        ticks, inputs, outputs = min(shape.ticks, 2), min(shape.inputs, 32), min(shape.outputs, 3)
        return Workload(4, min(shape.batch, 8), 6, ticks, inputs, 16, outputs)

    return {name: small(shape) if platform == "cpu" else shape for name, shape in WORKLOADS.items()}


def examine() -> Machine:
    platform, device = jax.default_backend(), jax.devices()[0].device_kind
    versions = f"neuroevo {ne.__version__}, JAX {jax.__version__}, Python {python_version()}"
    workers = 1 if platform == "tpu" else min(max(cores() // 2, 1), MOST_WORKERS)  # a TPU serves one process
    blocks = {
        name: timing.block_shapes(shape.hidden, shape.batch, episodes=shape.closed_loop)[1:]
        for name, shape in _shapes(platform).items()
    }
    description, kernel = f"{jax.device_count()} x {device}; {versions}", "pallas"
    if platform == "gpu":
        reason = mosaic.why_not()
        description += f"; Triton, since {reason}" if reason else "; Mosaic GPU"
        kernel = "pallas" if reason else "pallas:kernel=mosaic"
    return Machine(description, platform, workers, kernel, blocks, indrnn.methods())


def on_platform(platform: str, call: Callable[[], Any]) -> Any:
    """JAX may fall back to the CPU in a process that cannot open the GPU. No figure may come from there."""
    if jax.default_backend() != platform:
        raise RuntimeError(f"Unable to initialize backend {platform!r} in this process.")
    return call()


def train(task: str, options: Mapping[str, Any]) -> Trained:
    with tempfile.TemporaryDirectory() as folder:
        run = ne.evolve(task, out=folder, quiet=True, minutes=RUN_MINUTES, **options)
        history = run.history
    assert run.result is not None
    workloads.warn_if_stepwise(ne.task(task), run.policy.network, run.result["backend"])
    start, goal = history[0]["seconds"], RUNS[task]
    reached = (line["seconds"] - start for line in history if (line.get("validation_score") or 0.0) >= goal)
    return Trained(run.result, start, goal, next(reached, None))


def _parity(kind: str, shape: Workload, backend: str) -> parity.Parity:
    return parity.check(parity.KINDS[kind], shape, backend)


def _default_run(shape: Workload) -> timing.Timer:
    """A first run compiles. The process keeps its programs, so a second one needs the device only briefly."""
    run = partial(timing.default_runs, shape, "open_es", "pallas", [0])
    start_seconds = run(timing.Window(1, 2)).start_seconds
    return lambda: run(timing.Window(20, 60))._replace(start_seconds=start_seconds)


def plan(machine: Machine) -> list[Case]:
    """Every case. With eight workers, the first three waves are parity and the four workloads with their baselines."""
    shapes = _shapes(machine.platform)
    middle, largest = (8, 16) if machine.rehearsal else (MIDDLE, LARGEST)

    def speeds(*programs: str, population: int | None = None) -> Iterator[Case]:
        for (name, shape), program in itertools.product(shapes.items(), programs):
            shape = shape._replace(population=population or shape.population)
            backend, strategy, precision = [*program.split("/"), "", ""][:3]
            shape = shape._replace(precision=precision or None)
            call: Callable[[], timing.Timer] = partial(timing.first_generation, shape, strategy, backend, EFFORT)
            if backend == "baseline":
                call = partial(baseline.compiled, shape, EFFORT)
            elif strategy == "run":
                call = partial(_default_run, shape)
            path = "speed", name, str(shape.population), *program.split("/")
            yield Case(path, call, "alone" if population else "timed", backend == "pallas")

    def block_shape(name: str, backend: str) -> Case:
        call = partial(timing.first_generation, shapes[name], "open_es", backend, EFFORT)
        return Case(("blocks", name, str(shapes[name].population), backend), call, "timed", True)

    def recurrence(method: str) -> Case:
        call = partial(indrnn.compiled, method, 8 if machine.rehearsal else indrnn.STEPS, EFFORT)
        slow_to_compile = method == "unrolled"
        return Case(("indrnn", method), call, "alone" if slow_to_compile else "timed", method.startswith("pallas"))

    short = {"generations": 2, "validation_episodes": 2, "test_episodes": 2} if machine.rehearsal else {}
    each_workload = ([block_shape(name, backend) for backend in machine.blocks[name]] for name in shapes)
    in_turn = [case for cases in itertools.zip_longest(*each_workload) for case in cases if case]
    return [
        *(
            Case(("parity", name), partial(_parity, name, shapes[kind.workload], machine.kernel), "untimed", True)
            for name, kind in parity.KINDS.items()
        ),
        *speeds("pallas/open_es", "baseline"),
        *speeds("pallas/open_es/int8", "xla/open_es"),
        *speeds("pallas/run"),
        *(Case(("run", task), partial(train, task, short), "alone", True) for task in RUNS),
        *speeds("pallas/open_es", "baseline", population=largest),
        *(recurrence(method) for method in machine.indrnn if method != "unrolled"),
        *in_turn,
        *speeds("xla/open_es", "pallas/low_rank_es", population=largest),
        recurrence("unrolled"),
        *speeds("pallas/open_es", "baseline", "xla/open_es", population=middle),
    ]
