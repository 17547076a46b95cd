"""Breeds the neurons of a data set's last layer, before the first generation.

Without recurrence, what one neuron does depends on no other. So neurons can compete one by one, which takes far fewer
evaluations than a search among whole networks. In each round the layer gets as many offspring as it has neurons. Of
old and new, those stay that a linear readout would miss most. This finds the inputs that matter, and the time scales
and thresholds that suit them, so no rule has to guess those.
"""

import functools
from dataclasses import replace

import numpy as np

from neuroevo.engine.readout import ReadoutFit
from neuroevo.model import parameters
from neuroevo.model.genome import Coding
from neuroevo.model.network import layers
from neuroevo.model.parameters import Map, Role
from neuroevo.model.policy import Policy
from neuroevo.model.precision import BITS
from neuroevo.problems import linear

Neurons = dict[str, np.ndarray]  # the values of a layer's parameters by name, with a neuron in each last index

ROUNDS, MOST_ROUNDS, USUAL_SIZE = 8, 48, 256  # a layer that is smaller than usual has fewer offspring, and more rounds
SEEN = 0.6  # the share of the examples that judge a round. Other ones in each, so that no neuron stays by luck
BUSIEST = 2.5  # no offspring may fire more than this many times the firing target
FAINT = 0.05  # whitening does not bring out a variance that is far below this share of a column's

# The sizes of mutations:
NEW_WEIGHTS = 0.5  # the share of a fresh neuron's weights that a child adds to its parent's
UNEVEN = 4.0  # the most by which the logarithm of each weight deviates. With so much, one or two inputs are left
STRENGTH = 0.4  # the deviation of the logarithm of all of a neuron's weights together
CHILD_GENES, FRESH_GENES = 0.6, 1.2  # the deviation of the other genes


def is_possible(coding: Coding) -> bool:
    """Whether the last layer's neurons are independent of each other, and free to change."""
    network, last = coding.network, len(coding.network.hidden) - 1
    layer = layers(network)[last]
    is_free = {parameters.name_of(last, part) for part in ("input", "bias")} <= set(coding.evolving)
    return is_free and layer.recurrence != "full" and layer.density == 1 and network.plasticity is None


@linear.on_one_thread()
def bred(policy: Policy, fit: ReadoutFit, coding: Coding, firing_target: float | None, seed: int) -> Neurons:
    """New parameters for the last layer and the readout of a fresh policy. Only the training set has a say."""
    rng, size = np.random.default_rng(seed), policy.network.hidden[-1]
    mutation, busiest = Mutation(policy, coding, _table_rows(policy, fit), rng), BUSIEST * (firing_target or np.inf)
    choose = functools.partial(
        linear.most_useful, outputs=policy.outputs, count=size, balanced=policy.decoding.balanced
    )
    neurons, (x, y, examples, _) = mutation.first, fit.responses(policy)
    if not (len(x) and np.isfinite(x).all()):
        return neurons
    examples = np.unique(examples, return_inverse=True)[1]
    _, worth = choose(x, y)
    for _ in range(np.clip(ROUNDS * USUAL_SIZE // size, ROUNDS, MOST_ROUNDS)):
        offspring = mutation.offspring(neurons, worth)
        theirs = fit.responses(replace(policy, params={**policy.params, **offspring}))
        admitted = np.flatnonzero((theirs.rates <= busiest) & np.isfinite(theirs.x).all(0))
        x = np.hstack([x, theirs.x[:, admitted]])
        seen = (rng.permutation(examples.max() + 1) <= SEEN * examples.max())[examples]
        kept, worth = choose(x[seen], y[seen])
        x, kept = x[:, kept], np.append(np.arange(size), size + admitted)[kept]
        neurons = {name: np.concatenate([old, offspring[name]], -1)[..., kept] for name, old in neurons.items()}
    fitted = fit(replace(policy, params={**policy.params, **neurons})).params
    leak = -np.expm1(-policy.network.dt / np.maximum(fitted["readout.tau"], 1e-9))  # a search has no offset
    return neurons | {"readout.weight": fitted["readout.weight"], "readout.bias": leak * fitted["readout.offset"]}


class Mutation:
    """Makes offspring. Half are changed copies of useful neurons, and half are fresh.

    Attributes:
        first: the layer that it began with.
    """

    def __init__(self, policy: Policy, coding: Coding, rows: np.ndarray | None, rng: np.random.Generator) -> None:
        """`rows` are examples as the layer sees them, if they have one step."""
        last = len(policy.network.hidden) - 1
        own = [row for row in coding.genes.values() if row.layer == last and row.part != "input_delay"]
        self.first: Neurons = {row.name: policy.params[row.name] for row in own}
        self.weights = coding.genes[parameters.name_of(last, "input")]
        self.others = [row for row in own if row.name in coding.evolving and row.role not in (Role.WEIGHT, Role.DELAY)]
        self.rows, self.rng = rows, rng
        # A matrix is rounded on a grid that reaches its largest weight, so that one must not dwarf the rest.
        self.largest_gene = 12.0 if BITS.get(policy.network.precision, 8) == 8 else 3.0

    def offspring(self, neurons: Neurons, worth: np.ndarray) -> Neurons:
        rng, size = self.rng, len(worth)
        shares = (worth + 1e-30) / (worth + 1e-30).sum()
        is_child, parents = rng.random(size) < 0.5, rng.choice(size, size, p=shares)
        young = {name: np.where(is_child, x[..., parents], self.first[name]) for name, x in neurons.items()}
        for row in self.others:
            steps = row.scale * np.where(is_child, CHILD_GENES, FRESH_GENES) * rng.normal(size=size)
            young[row.name] = young[row.name] * np.exp(steps) if row.map is Map.POSITIVE else young[row.name] + steps
        genes = neurons[self.weights.name] / self.weights.scale
        young[self.weights.name] = self.weights.scale * self._weights(genes, shares, is_child, parents)
        return {name: x.astype(np.float32) for name, x in young.items()}

    def _weights(self, genes: np.ndarray, shares: np.ndarray, is_child: np.ndarray, parents: np.ndarray) -> np.ndarray:
        rng, size = self.rng, len(shares)
        relevance = np.sqrt(genes**2 @ shares)  # of each input: how much the useful neurons listen to it
        fresh = self._directions() * (relevance / _size(relevance))[:, None]
        before = np.where(is_child, genes[:, parents], fresh)
        unevenness = UNEVEN * rng.random(size) ** 2
        after = (before + NEW_WEIGHTS * is_child * fresh) * np.exp(unevenness * rng.normal(size=genes.shape))
        after *= _size(before) / _size(after) * np.exp(STRENGTH * rng.normal(size=size))
        return np.clip(after, -self.largest_gene, self.largest_gene)

    def _directions(self) -> np.ndarray:
        """The genes of a fresh layer's weights. They are random, but in a table's first layer some follow its rows.

        Where columns are correlated, a random direction sees little but what they have in common, so half are whitened.
        Among many columns it sees little at all. So the more there are, the more neurons look along the difference of
        two rows (after Bolager et al. 2023, "Sampling weights of deep neural networks").
        """
        (inputs, size), rng = self.weights.shape, self.rng
        genes = rng.normal(size=(inputs, size))
        if self.rows is None:
            return genes
        axes, shrinking = self._whitening
        genes[:, ::2] += axes.T @ ((shrinking - 1) * (axes @ genes[:, ::2]))
        first, second = self.rows[rng.integers(len(self.rows), size=(2, size * inputs // (inputs + 100)))]
        genes[:, : len(first)] = (first - second).T
        return genes * inputs**0.5 / np.maximum(_size(self.rows @ genes), 1e-6)

    @functools.cached_property
    def _whitening(self) -> tuple[np.ndarray, np.ndarray]:
        """The principal axes of the rows, and a factor for each that evens out their variances."""
        assert self.rows is not None
        _, lengths, axes = np.linalg.svd(self.rows, full_matrices=False)
        return axes, np.sqrt(FAINT / (FAINT + lengths[:, None] ** 2 / len(self.rows)))


def _size(x: np.ndarray) -> np.ndarray:
    """The root mean square of each column, but never zero."""
    return np.sqrt((x**2).mean(0)) + 1e-30


def _table_rows(policy: Policy, fit: ReadoutFit) -> np.ndarray | None:
    network, x = policy.network, fit.examples.x
    if x.shape[1] > 1 or len(network.hidden) > 1 or network.encoder != "current" or policy.decoding.spikes:
        return None
    rows = x[:: 1 + len(x) // 1024, 0] * policy.scale
    return rows - rows.mean(0)
