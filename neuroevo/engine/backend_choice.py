"""The back end for a run. `auto` tries a kernel on the run's own work: its task, network and kind of candidate."""

import functools
from collections.abc import Callable

import jax
from jax import Array

from neuroevo.base import devices
from neuroevo.cluster import collectives
from neuroevo.engine import evaluators
from neuroevo.engine.evolution import Evolution
from neuroevo.engine.generation import Progress, Weights
from neuroevo.model import backends, inputs
from neuroevo.model.net import Activity, build
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Data, Task, judge
from neuroevo.search.descent import Descent
from neuroevo.search.strategy import Population, Strategy

MEMBERS = 32  # of the first generation, on which a kernel is tried
NUDGE = 1e-4  # a change of all parameters by this share does what rounding might, only more so

Evaluation = Callable[[Progress, Population, Data, float], tuple[Array, Activity | None]]


def for_run(name: str, task: Task, network: Network, strategy: Strategy, start: Policy | None = None) -> str:
    """`auto` may rest on a timing, so every process takes what the first one found."""
    # Gradient descent has no candidates, so for it a kernel is tried on random inputs.
    probe = None if isinstance(strategy, Descent) else functools.partial(_probe, task, network, strategy, start)
    return collectives.first(lambda: evaluators.for_task(task).choose_backend(name, task, network, probe))


def _probe(task: Task, network: Network, strategy: Strategy, start: Policy | None) -> backends.Probe:
    """Each candidate's score and spike counts, on one device."""
    generation = Evolution(task, network, strategy, backend="xla", devices=devices.local()[:1], start=start)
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

    def respond(backend: str, nudge: float) -> backends.Response:
        scores, activity = evaluation(backend)(progress, members, data, nudge)
        return scores, () if activity is None else activity.counts

    def run(backend: str) -> backends.Trial:
        trial = backends.timed(lambda: respond(backend, 0.0))
        return trial._replace(nudged=respond(backend, NUDGE)) if backend == "xla" else trial

    return run


def _evaluation(generation: Evolution, backend: str) -> Evaluation:
    def evaluate_member(shared: tuple[Progress, Data, float], member: Population) -> tuple[Array, Activity | None]:
        progress, data, nudge = shared

        def measure(weights: Weights) -> tuple[Array, Activity | None]:
            params = jax.tree.map(lambda values: values * (1 + nudge), weights.params)
            net = build(generation.network, params, weights.shift, weights.scale, backend=backend)
            score, _, activity = judge(generation.task, net, jax.random.key(1), data)
            return score, activity

        return generation.candidates(measure, progress, member)

    @jax.jit
    def evaluate(progress: Progress, members: Population, data: Data, nudge: float) -> tuple[Array, Activity | None]:
        return devices.spread(evaluate_member, (progress, data, nudge), members, generation.mesh)

    return evaluate
