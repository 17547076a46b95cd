"""The errors of a real device: parameters that are off by a random factor, and neurons that never fire.

`build` gives a net that can have faults, and `draw_faults` gives it those of one device. A task calls that wherever an
episode or an example begins. For a plain net it does nothing, so no task needs to know which kind it has.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from neuroevo.base import noise
from neuroevo.base.errors import check_number
from neuroevo.kernels import axons
from neuroevo.kernels.cell import SCALAR, Cell, plain_tracing
from neuroevo.kernels.layer import Layer, LowRank, Plastic, Quantised, Readout, Weights
from neuroevo.model import batches, lowering
from neuroevo.model import chip as chips
from neuroevo.model import net as nets
from neuroevo.model.batches import Result, Split
from neuroevo.model.net import Net
from neuroevo.model.network import Network, chip_of, layers
from neuroevo.model.parameters import formed, name_of

ALIVE = "hidden.alive"  # `build` takes this beside the parameters: for all hidden neurons, 0 for one that is to be dead
STREAM = 2**32 - 1  # folded into an episode's key. A task's own keys take the low numbers
MOST_MISMATCH = 2.0
WEIGHTS_AT_ONCE = 2**22  # of all the devices on which examples are scored at the same time


@dataclass(frozen=True)
class Faults:
    """Each parameter is multiplied by `exp(mismatch * z)`, and each hidden neuron is dead with probability `dead`."""

    mismatch: float = 0.0
    dead: float = 0.0

    def __post_init__(self) -> None:
        check_number("mismatch", self.mismatch, high=MOST_MISMATCH)
        check_number("dead", self.dead, high=1)

    def __bool__(self) -> bool:
        return bool(self.mismatch or self.dead)


NO_FAULTS = Faults()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Faulty(Net):
    """A net that keeps what each new device is drawn from."""

    _intact: tuple[Layer, ...]
    _neurons: tuple[dict[str, Array], ...]  # for each layer, what its coefficients are computed from
    _alive: Array  # of all hidden neurons
    _network: Network = field(metadata={"static": True})
    _faults: Faults = field(metadata={"static": True})


def build(
    network: Network, params: Mapping[str, Any], shift: ArrayLike, scale: ArrayLike, *, backend: str, faults: Faults
) -> Net:
    """`net.build`, for a net that is to meet these faults. Its weights are rounded first."""
    values = {name: x for name, x in params.items() if name != ALIVE}
    net = nets.build(network, values, shift, scale, backend=backend)
    if not faults and ALIVE not in params:
        return net
    if chip_of(network):
        neurons = [lowering.circuit(network, values, scale).registers]
    else:
        names = [[*layer.params, axons.DELAY] for layer in layers(network)]
        neurons = [
            {part: jnp.asarray(values[name_of(i, part)], jnp.float32) for part in parts if name_of(i, part) in values}
            for i, parts in enumerate(names)
        ]
    # A neuron's first coefficient says whether it is alive.
    intact = tuple(x._replace(coefficients=(jnp.ones_like(x.bias), *x.coefficients)) for x in net._layers)
    return Faulty(
        **vars(replace(net, _layers=intact, _cells=tuple(map(_mortal, net._cells)))),
        _intact=intact,
        _neurons=tuple(neurons),
        _alive=jnp.asarray(params.get(ALIVE, np.ones(sum(network.hidden))), jnp.float32),
        _network=network,
        _faults=faults,
    )


def _mortal(cell: Cell) -> Cell:
    """The cell with one more coefficient, the first. Where that is 0 the output is 0, whatever the neuron does."""
    if isinstance(cell, axons.Delayed):  # a dead neuron puts nothing into its line
        return axons.delayed(_mortal(cell.inner), cell.longest, packed=cell.packed)
    jaxpr = _with_life(cell.jaxpr)
    return replace(cell, source=f"{jaxpr}{jaxpr.consts}", jaxpr=jaxpr)


@functools.lru_cache(maxsize=128)
def _with_life(closed: ClosedJaxpr) -> ClosedJaxpr:
    def update(alive: Array, *arguments: Array) -> list[Array]:
        *state, output = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arguments)
        return [*state, jnp.where(alive > 0, output, jnp.float32(0))]

    with plain_tracing():
        return jax.make_jaxpr(update)(SCALAR, *closed.in_avals)


def draw_faults(net: Net, key: Array) -> Net:
    """The net on the device of this key, in place of any that it was on. Its parameters do not enter the draw."""
    if not isinstance(net, Faulty):
        return net
    network, faults = net._network, net._faults
    dead_key, mismatch_key = jax.random.split(jax.random.fold_in(key, STREAM))
    alive = net._alive
    if faults.dead:
        alive = jnp.where(jax.random.bernoulli(dead_key, faults.dead, alive.shape), 0.0, alive)
    if network.chip is None:
        lives = jnp.split(alive, np.cumsum(network.hidden)[:-1])
    else:  # all its neurons are one layer, which ends with the outputs
        lives = [jnp.pad(alive, (0, net._intact[0].bias.size - alive.size), constant_values=1)]

    factors, drawn = _Factors(mismatch_key, faults.mismatch), []
    for index, (now, layer, life) in enumerate(zip(net._layers, net._intact, lives, strict=True)):
        if faults.mismatch:
            layer = _mismatched(net, index, factors)
        added = now.coefficients[: -len(layer.coefficients)]  # such as the slope of a surrogate gradient
        drawn.append(layer._replace(coefficients=(*added, life, *layer.coefficients[1:])))
    return replace(net, _layers=tuple(drawn), _spike_input=None if faults.mismatch else net._spike_input)


class _Factors:
    """Gives fresh factors with each call, from one stream."""

    def __init__(self, key: Array, mismatch: float) -> None:
        self.key, self.mismatch, self.used = key, mismatch, 0

    def __call__(self, shape: tuple[int, ...]) -> Array:
        start, self.used = self.used, self.used + math.prod(shape)
        return jnp.exp(self.mismatch * noise.normal(self.key, shape, start=start))

    def times(self, values: Weights) -> Array:
        dense = _dense(values)
        return dense * self(dense.shape)


def _mismatched(net: Faulty, index: int, factors: _Factors) -> Layer:
    network, layer, own = net._network, net._intact[index], net._neurons[index]
    has_delays = isinstance(net._cells[index], axons.Delayed)
    counted = "most_spikes" if network.chip else axons.DELAY if has_delays else None  # no analog quantity
    own = {name: own[name] if name == counted else factors.times(own[name]) for name in sorted(own)}
    readout = layer.readout
    if chip := chip_of(network):  # its readout only picks the voltages of the output neurons
        assert readout is not None
        coefficients = chips.coefficients(chip, own, readout.bias.size, network.dt)
    else:
        coefficients = nets.cells_of(network)[index].coefficients(own, layer.bias.size)
        if readout is not None:
            decay = readout.decay ** (1 / factors(readout.decay.shape))  # of a time constant times that factor
            readout = Readout(factors.times(readout.weight), factors.times(readout.bias), decay)
    assert layer.input is not None
    return layer._replace(
        input=factors.times(layer.input),
        recurrent=None if layer.recurrent is None else factors.times(layer.recurrent),
        bias=factors.times(layer.bias),
        coefficients=(layer.coefficients[0], *coefficients),
        readout=readout,
        plastic=None if layer.plastic is None else _mismatched_rule(layer.plastic, factors),
    )


def _mismatched_rule(plastic: Plastic, factors: _Factors) -> Plastic:
    """The kernels have one strength for all plastic synapses that leave a neuron, so these share a factor."""
    matrices = {part: x._replace(strength=factors.times(x.strength)) for part, x in sorted(plastic.matrices.items())}
    return Plastic(matrices, jax.tree.map(factors.times, plastic.modulator))


def _dense(weights: Weights) -> Array:
    """With a factor for each entry, a matrix is no longer whole numbers, nor a shared one plus a thin mutation."""
    if isinstance(weights, LowRank):
        return formed(weights._replace(base=_dense(weights.base)))
    return weights.floats * weights.scale if isinstance(weights, Quantised) else weights.astype(jnp.float32)


def map_examples(function: Callable[[Net, Split], Result], net: Net, split: Split, key: Array | None = None) -> Result:
    """`function(net, example)` for all examples, each on a device of its own. It is given no targets."""
    if not isinstance(net, Faulty):
        return batches.map_examples(functools.partial(function, net), split)
    key = jax.random.key(0) if key is None else key

    def one(example: Split) -> Result:
        return function(draw_faults(net, jax.random.fold_in(key, example.y)), example._replace(y=None))

    size = sum(leaf.size for leaf in jax.tree.leaves(net._intact))
    return batches.map_examples(one, split._replace(y=jnp.arange(len(split.x))), max(1, WEIGHTS_AT_ONCE // size))
