"""The policies that a run with objectives or descriptors keeps.

A strategy only offers networks. Each is validated on the same episodes, and those values alone decide on its place,
so a lucky evaluation in training holds none.
"""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from neuroevo.base import devices
from neuroevo.engine import figures
from neuroevo.engine.evaluators import NETWORKS_A_CALL, Evaluator, Scored
from neuroevo.engine.experiment import Experiment
from neuroevo.engine.generation import Progress, Weights
from neuroevo.engine.learner import generation_of
from neuroevo.engine.programs import Program
from neuroevo.engine.scoring import STREAMS, stream
from neuroevo.formats import policy_file
from neuroevo.model import precision
from neuroevo.model.policy import Policy
from neuroevo.search import pareto
from neuroevo.search.goals import SCORE, Goals
from neuroevo.search.strategy import Genome, copies

Table = dict[str, np.ndarray]  # arrays with a row for each network
FRONT = 128  # members at most
SURE = 3.0  # standard errors between a member and the edges of its cell
MARGIN = 0.1  # of an objective's range, by which the hypervolume's reference point lies beyond the worst member


class Archive(NamedTuple):
    """Its members are in the order of their cells, or from the best in the first objective to the worst."""

    policies: Table  # as `policy_file.arrays_of` names them
    values: Table  # on validation, for each of `Goals.names`
    errors: Table  # the standard errors of those; zero for costs
    generations: np.ndarray  # in which each was validated
    worst: np.ndarray  # [objectives]: the lowest of `Goals.gains` that any member has ever had
    judged: np.ndarray  # checksums of the genomes on offer that have been validated

    def to_arrays(self) -> Table:
        arrays = {"generations": self.generations, "worst": self.worst, "judged": self.judged}
        arrays |= {"values": np.array(list(self.values.values())), "errors": np.array(list(self.errors.values()))}
        return arrays | {f"policies/{name}": x for name, x in self.policies.items()}

    @classmethod
    def from_arrays(cls, goals: Goals, arrays: Mapping[str, np.ndarray]) -> "Archive":
        policies = {name.removeprefix("policies/"): x for name, x in arrays.items() if name.startswith("policies/")}
        values, errors = (dict(zip(goals.names, arrays[part], strict=True)) for part in ("values", "errors"))
        return cls(policies, values, errors, arrays["generations"], arrays["worst"], arrays["judged"])

    def policy(self, member: int, like: Policy) -> Policy:
        """`like` is any policy of the run."""
        return policy_file.from_arrays(like.network, like.decoding, _rows(self.policies, member), like.seen)

    def reference(self, goals: Goals) -> np.ndarray:
        """As gains: the corner of the hypervolume, or what a repertoire's scores are counted from."""
        if not goals.objectives:
            return np.minimum(self.worst, 0)
        extent = goals.gains(self.values).max(0, initial=-np.inf) - self.worst
        usual = self.worst - MARGIN * np.where(extent > 0, extent, 1)
        return np.array(
            [x if y.worst is None else y.sign * y.worst for x, y in zip(usual, goals.objectives, strict=True)]
        )


def summary(goals: Goals, values: Table, reference: np.ndarray) -> dict[str, float]:
    """The hypervolume of networks with these values, or their coverage and QD score."""
    values = _rows(values, _are_finite(values))
    if goals.objectives:
        return {"hypervolume": pareto.hypervolume(goals.gains(values), reference)}
    scores = values[SCORE][_places(goals, values)].astype(float)
    return {"coverage": len(scores) / goals.cells, "qd_score": float((scores - reference[0]).sum())}


def _sureness(goals: Goals, values: Table, errors: Table) -> np.ndarray:
    """How many standard errors each network lies inside its cell, up to `SURE`."""
    found = np.full(len(values[SCORE]), SURE)
    for name, low, high, cells in goals.descriptors:
        edges = np.concatenate([[-np.inf], np.linspace(low, high, cells + 1)[1:-1], [np.inf]])
        above = np.searchsorted(edges, values[name])
        room = np.minimum(edges[above] - values[name], values[name] - edges[above - 1])
        found = np.minimum(found, np.divide(room, errors[name], out=found.copy(), where=errors[name] > 0))
    return found


def _places(goals: Goals, values: Table, errors: Table | None = None) -> np.ndarray:
    """The rows that hold a place, in the archive's order. Of two that are equal, the earlier one keeps it.

    With `errors`, a network that surely belongs in its cell goes before one that may be there by luck. The best
    network of all keeps its place anyway.
    """
    rows = np.flatnonzero(_are_finite(values))
    values = _rows(values, rows)
    if goals.descriptors:
        scores = values[SCORE]
        sureness = np.zeros(len(rows)) if errors is None else _sureness(goals, values, _rows(errors, rows))
        order = np.lexsort((-scores, -sureness, scores < scores.max(initial=-np.inf)))
        return rows[order[np.unique(goals.cell(values)[order], return_index=True)[1]]]
    gains = goals.gains(values)
    kept = np.flatnonzero(pareto.on_front(gains))
    while len(kept) > FRONT:
        kept = np.delete(kept, pareto.crowding(gains[kept], np.zeros(len(kept))).argmin())
    return rows[kept[np.argsort(-gains[kept, 0], kind="stable")]]


def _are_finite(values: Table) -> np.ndarray:
    return np.logical_and.reduce([np.isfinite(x) for x in values.values()])


def _rows(tree: Any, index: Any) -> Any:
    return {name: _rows(x, index) for name, x in tree.items()} if isinstance(tree, dict) else tree[index]


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[-1], dict):
        return {name: _joined([part[name] for part in parts]) for name in parts[-1]}
    return np.concatenate(parts)


class Archivist:
    """Validates what the strategy offers, and tests the members, on the devices of this process."""

    def __init__(self, experiment: Experiment, evaluator: Evaluator, population: int) -> None:
        options, task = experiment.options, experiment.task
        self.experiment, self.evaluator, self.goals = experiment, evaluator, options.goals
        self._generation = generation = generation_of(experiment, devices.local())
        strategy = generation.strategy
        self._offers = jax.jit(strategy.members or (lambda search: copies(strategy.mean(search), 1)))
        self._weights = Program(self._weights_of, generation.mesh, quickly=evaluator.quickly)
        self._figures = jax.jit(jax.vmap(self._figures_of))
        self._data = functools.cache(lambda: task.calibrate and devices.replicate(task.data["train"], generation.mesh))
        # So many offers keep validation a small part of the run. The others wait for the next one.
        affordable = population * options.validate_every // (2 * options.validation_episodes)
        self._most = NETWORKS_A_CALL * max(1, affordable // NETWORKS_A_CALL)

    def updated(self, archive: Archive | None, state: Progress, seed: int, generation: int, *, whole: bool) -> Archive:
        """After validating the offers that are new: all of them if `whole`, and else as many as are affordable."""
        state = jax.device_get(state)
        offers = jax.device_get(self._offers(state.search))
        flat = np.concatenate([x.reshape(len(x), -1) for x in offers.values()], axis=1)
        checksums, rows = np.unique(np.array([zlib.crc32(row) for row in flat], np.uint32), return_index=True)
        is_judged = np.isin(checksums, () if archive is None else archive.judged)
        waits = np.random.default_rng([seed, generation]).exponential(size=len(rows))
        if archive is not None and self.goals.descriptors and len(flat) == self.goals.cells:  # an offer for each cell
            waits /= 1 + self._doubts(archive)[rows] ** 2
        chosen = np.flatnonzero(~is_judged)
        chosen = chosen[np.argsort(waits[chosen])[: None if whole else self._most]]
        if archive is not None and not len(chosen):
            return archive
        is_judged[chosen] = True
        policies = self._policies(_rows(offers, rows[chosen]), state._replace(search=None))
        new = policies, *self.measured(policies, "validation", seed), np.full(len(chosen), generation)
        if archive is not None:
            new = tuple(_joined([old, more]) for old, more in zip(archive, new, strict=False))
        return self._settled(
            Archive(*new, np.array(np.inf) if archive is None else archive.worst, checksums[is_judged])
        )

    def revalidated(self, archive: Archive, seed: int) -> Archive:
        """For a resume, since the task may have changed."""
        values, errors = self.measured(archive.policies, "validation", seed)
        return self._settled(archive._replace(values=values, errors=errors))

    def measured(self, policies: Table, split: str, seed: int) -> tuple[Table, Table]:
        """The figures of each policy, and their standard errors."""
        options = self.experiment.options
        episodes = options.test_episodes if split == "test" else options.validation_episodes

        def measure(some: Table, count: int) -> Table:
            params = dict(some)
            shift, scale = params.pop(policy_file.SHIFT), params.pop(policy_file.SCALE)
            weights = Weights(params, shift, scale)  # type: ignore[arg-type]
            scored = self.evaluator.means(weights, count, stream(seed, STREAMS[split]), split, episodes)
            return self._figures(weights, scored)

        found = _in_batches(measure, policies)
        both = {name: found.get(name, np.zeros((0, 2), np.float32)) for name in self.goals.names}
        return _rows(both, np.s_[:, 0]), _rows(both, np.s_[:, 1])

    def _doubts(self, archive: Archive) -> np.ndarray:
        """For each cell, 0 if its member surely belongs there, and the most if it has none."""
        doubts = np.full(self.goals.cells, 2 * SURE)
        doubts[self.goals.cell(archive.values)] = SURE - _sureness(self.goals, archive.values, archive.errors)
        return doubts

    def _settled(self, archive: Archive) -> Archive:
        places = _places(self.goals, archive.values, archive.errors)
        policies, values, errors, generations = (_rows(x, places) for x in archive[:4])
        worst = np.minimum(archive.worst, self.goals.gains(values).min(0, initial=np.inf))
        return Archive(policies, values, errors, generations, worst, archive.judged)

    def _policies(self, genomes: Genome, state: Progress) -> Table:
        def arrays(some: Genome, _: int) -> Table:
            params, shift, scale = jax.device_get(self._weights(some, state, self._data()))
            if not precision.is_integer(self.experiment.network.precision):
                return {**params, policy_file.SHIFT: shift, policy_file.SCALE: scale}
            rounded = (
                self._generation.policy(Weights(_rows(params, i), shift[i], scale[i])) for i in range(len(shift))
            )
            return jax.tree.map(lambda *x: np.stack(x), *map(policy_file.arrays_of, rounded))

        return _in_batches(arrays, genomes)

    def _weights_of(self, genomes: Genome, state: Progress, data: Any) -> Weights:
        return jax.lax.map(lambda genome: self._generation.offered(genome, state, data), genomes)

    def _figures_of(self, weights: Weights, scored: Scored) -> dict[str, Any]:
        task, network = self.experiment.task, self.experiment.network
        found = {SCORE: scored.scores} | figures.of_metrics(self.goals, scored.metrics, "score too")  # type: ignore[arg-type]
        costs = figures.of_costs(self.goals, task, network, weights.params, weights.scale, scored.tally)
        return found | {name: x * np.array([1, 0], np.float32) for name, x in costs.items()}


def _in_batches(function: Any, table: Mapping[str, np.ndarray]) -> Table:
    """`function(rows, count)` gets batches of one size, so that it compiles once. The first `count` rows are real."""
    total, parts = len(next(iter(table.values()))), []
    for first in range(0, total, NETWORKS_A_CALL):
        count = min(NETWORKS_A_CALL, total - first)
        found = function(_rows(dict(table), first + np.arange(NETWORKS_A_CALL) % count), count)
        parts.append(_rows(jax.device_get(found), slice(count)))
    return _joined(parts) if parts else {}
