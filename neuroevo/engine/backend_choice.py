"""The back end for a run, and the trial of a kernel against `xla`, which `auto` and `neuroevo bench` both use."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from neuroevo.base import devices
from neuroevo.cluster import collectives
from neuroevo.engine import evaluators
from neuroevo.engine.evolution import Evolution
from neuroevo.engine.generation import Progress, Weights
from neuroevo.kernels.layer import Unsupported
from neuroevo.model import inputs
from neuroevo.model.faults import NO_FAULTS, Faults
from neuroevo.model.net import Activity
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Data, Task, judge
from neuroevo.search.descent import Descent
from neuroevo.search.strategy import Population, Strategy

MEMBERS = 32  # of the first generation, on which a kernel is tried
NUDGE = 1e-4  # a change of all parameters by this share does what rounding might, only more so
TOLERANCE = 0.02  # of the deviation among candidates
ENOUGH = 0.9  # the share of values that must agree. Below it, a kernel is wrong and does not just round differently
REPEATS, LONGEST_TIMING = 4, 2.0  # a timing stops after that many calls, or seconds

Response = tuple[Array, tuple[Array, ...]]  # each candidate's score, and each layer's spike counts
Evaluation = Callable[[Progress, Population, Data, float], tuple[Array, Activity | None]]


class Parity(NamedTuple):
    """A back end beside `xla`."""

    agreement: float  # the share of values that match, in the scores or in a layer's spike counts, whichever is worse
    slowdown: float  # its time over that of `xla`
    spikes: float  # in all. Silent networks would agree on any kernel
    reference_spikes: float

    @property
    def sound(self) -> bool:
        return self.agreement >= ENOUGH


def for_run(
    name: str, task: Task, network: Network, strategy: Strategy, start: Policy | None = None, faults: Faults = NO_FAULTS
) -> str:
    """`auto` may rest on a timing, so every process takes what the first one found."""

    def passing(_: str) -> str:
        return _first_to_pass(trial(task, network, strategy, start, faults))

    tried = None if isinstance(strategy, Descent) else passing  # on an accelerator, gradients go through xla anyway
    return collectives.first(lambda: evaluators.for_task(task).choose_backend(name, task, network, tried))


def _first_to_pass(compare: Callable[[str], Parity]) -> str:
    """The first of this device's kernels that is right, and faster than `xla`."""
    from neuroevo.kernels import pallas  # on use, as `kernels.load` does

    faults: list[str] = []
    for name in pallas.variants():
        if fault := _fault(compare, name):
            faults.append(f"{fault}, as {name}" if faults else fault)
            continue
        if faults:
            warnings.warn(f"using {name}, not pallas: {faults[0]}.", stacklevel=1)
        return name
    raise Unsupported("; ".join(faults))


def _fault(compare: Callable[[str], Parity], name: str) -> str | None:
    try:
        found = compare(name)
    except Exception as error:  # a compiler can fail in any way
        return f"its kernel does not compile here ({(str(error) or type(error).__name__).splitlines()[0][:200]})"
    if not found.sound:
        return "its kernel disagrees with the reference on this device"
    return f"its kernel takes {found.slowdown:.1f} times as long on these shapes" if found.slowdown > 1 else None


def trial(
    task: Task, network: Network, strategy: Strategy, start: Policy | None = None, faults: Faults = NO_FAULTS
) -> Callable[[str], Parity]:
    """Evaluates the first members of a run on `xla`, on one device. Gives a function that compares a back end."""
    generation = Evolution(
        task, network, strategy, backend="xla", devices=devices.local()[:1], start=start, faults=faults
    )
    data = jax.device_put(generation.training_data)

    @jax.jit
    def first_members() -> tuple[Progress, Population]:
        progress, key = generation.start(jax.random.key_data(jax.random.key(0)))
        population, search = strategy.ask(jax.random.wrap_key_data(key), progress.search)
        return progress._replace(search=search), jax.tree.map(lambda leaf: leaf[:MEMBERS], population)

    progress, members = first_members()
    evaluation = functools.cache(functools.partial(_evaluation, generation))
    # As in a run, a first pass finds the scale of the inputs, without which a network may be silent or saturated.
    _, activity = evaluation("xla")(progress, members, data, 0.0)
    if activity is not None:
        progress = progress._replace(inputs=jax.jit(inputs.pool)(activity.inputs))

    def respond(backend: str, nudge: float = 0.0) -> Response:
        scores, activity = evaluation(backend)(progress, members, data, nudge)
        return scores, () if activity is None else activity.counts

    (expected, reference_seconds), nudged = timed(lambda: respond("xla")), jax.device_get(respond("xla", NUDGE))

    def compare(backend: str) -> Parity:
        got, seconds = timed(lambda: respond(backend))
        spikes = (float(sum(map(np.sum, counts))) for _, counts in (got, expected))
        return Parity(agreement(got, expected, nudged), seconds / reference_seconds, *spikes)

    return compare


def timed(respond: Callable[[], Response]) -> tuple[Response, float]:
    """The response, and its seconds. The first call compiles, and the fastest of the others counts."""
    response, seconds = jax.device_get(respond()), list[float]()
    while len(seconds) < REPEATS and sum(seconds) < LONGEST_TIMING:
        start = time.perf_counter()
        jax.block_until_ready(respond())
        seconds.append(time.perf_counter() - start)
    return response, min(seconds)


def agreement(response: Response, expected: Response, nudged: Response) -> float:
    """See `Parity`.

    Rounding moves a few spikes, and a closed loop may then take another course. So a value may also be off by a few
    times what the reference's own values move when its parameters are nudged.
    """

    def share(got: Array, expected: Array, nudged: Array) -> float:
        finite = np.isfinite(expected) & np.isfinite(nudged)
        values, moved = (np.asarray(x, float)[finite] if finite.any() else np.zeros(1) for x in (expected, nudged))
        allowed = 1e-6 + TOLERANCE * values.std() + 4 * np.sqrt(np.mean((moved - values) ** 2))
        return float(np.isclose(got, expected, rtol=1e-5, atol=allowed, equal_nan=True).mean())

    return min(jax.tree.leaves(jax.tree.map(share, response, expected, nudged)))


def _evaluation(generation: Evolution, backend: str) -> Evaluation:
    def evaluate_member(shared: tuple[Progress, Data, float], member: Population) -> tuple[Array, Activity | None]:
        progress, data, nudge = shared

        def measure(weights: Weights) -> tuple[Array, Activity | None]:
            params = jax.tree.map(lambda values: values * (1 + nudge), weights.params)
            net = generation.net(weights._replace(params=params), None, backend)
            score, _, activity = judge(generation.task, net, jax.random.key(1), data)
            return score, activity

        return generation.candidates(measure, progress, member)

    @jax.jit
    def evaluate(progress: Progress, members: Population, data: Data, nudge: float) -> tuple[Array, Activity | None]:
        return devices.spread(evaluate_member, (progress, data, nudge), members, generation.mesh)

    return evaluate
