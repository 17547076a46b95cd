"""The contract of the episode op: a network in a loop with an environment, for one candidate and one episode.

The world is all that the loop carries beside the layers' state, as W words (see `scalar.pack`). Its first word is a
bool: whether the episode goes on. For each step t below `length`, as long as it does:

    world, x = sense(world)                          x is [H, I], all float32 or all bool
    each layer takes one step, as in `layer.py`      the first on x, each other on the outputs of the one before
    world = act(world, readout, noise[t])            readout is [O], the last layer's, after its last tick

`sense` and `act` are scalar programs, and their inputs and outputs are in the order written. An episode that has ended
is left as it is, so a long one can run as several calls. The op has no gradient: the step-by-step loop of
`problems/control.py` gives that, and defines what is correct.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import jax
import numpy as np
from jax import Array

from neuroevo import kernels
from neuroevo.kernels import layer
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Layer, Unsupported
from neuroevo.kernels.scalar import Program

# The back ends that can run an episode whole, and the module with each one's `Kernel`.
KERNELS = {"events": "neuroevo.kernels.events.episodes", "pallas": "neuroevo.kernels.pallas.episodes"}

Words = Sequence[Array]  # vectors of int32


@dataclass(frozen=True, eq=False)
class Spec:
    """What a kernel is specialised on, beside shapes."""

    cells: tuple[Cell, ...]  # of each layer
    sizes: tuple[int, ...]  # N of each layer
    ticks: int
    outputs: int  # O
    x: jax.ShapeDtypeStruct  # [H, I]
    sense: Program
    act: Program

    @property
    def world(self) -> tuple[np.dtype, ...]:
        """The type of each word."""
        return self.sense.inputs


class State(NamedTuple):
    layers: tuple[layer.State, ...]
    world: Array  # [W] int32


class Inputs(NamedTuple):
    noise: Array | None  # [T, Z] int32 words; None if `act` reads none. Candidates share it
    length: Array  # int32, from 0 to T if there is noise


class Kernel(Protocol):
    """What a module in KERNELS offers."""

    def check(self, spec: Spec) -> None:
        """Raises Unsupported if it cannot run these episodes, which then run step by step."""

    def run(self, spec: Spec, layers: tuple[Layer, ...], state: State, inputs: Inputs, options: str = "") -> State:
        """The op above. It is called under `jax.vmap` over episodes and candidates."""


def _load(backend: str) -> Kernel:
    name = backend.partition(":")[0]
    if name not in KERNELS:
        raise Unsupported(f"the {name} back end has no kernel for whole episodes")
    kernels.load(backend)
    return cast(Kernel, importlib.import_module(KERNELS[name]))


def check(backend: str, spec: Spec | None = None) -> None:
    """Raises Unsupported unless the back end runs these episodes whole; without a spec, unless it runs any."""
    kernel = _load(backend)
    if spec is not None:
        kernel.check(spec)


def prepare(backend: str, function: Callable[..., Words], *like: jax.ShapeDtypeStruct) -> Callable[..., Words]:
    """A function that makes the op's inputs from arrays like these, in the form that is quickest to compile.

    That is the function itself, unless the kernel's module has a `prepare` of its own.
    """
    own = getattr(_load(backend), "prepare", None)
    return function if own is None else own(function, *like)


def run(backend: str, spec: Spec, layers: tuple[Layer, ...], state: State, inputs: Inputs) -> State:
    """The op, on a back end that `check` has passed."""
    x = jax.ShapeDtypeStruct((1, *spec.x.shape), spec.x.dtype)
    try:
        for cell, weights, before in zip(spec.cells, layers, state.layers, strict=True):
            given = layer.Inputs(cast(Array, x), None, inputs.length)
            layer.check_shapes(layer.Spec(cell, spec.ticks), weights, before, given)
            x = jax.ShapeDtypeStruct((1, spec.ticks, weights.bias.size), np.float32)
    except Unsupported as reason:
        raise kernels.refusal(backend, reason) from reason
    return _load(backend).run(spec, layers, state, inputs, backend.partition(":")[2])
