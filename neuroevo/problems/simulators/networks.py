"""A network on its way to a worker: built in the run's process, and sent as one vector."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import PyTreeDef

from neuroevo.kernels import layer
from neuroevo.model.decoding import Decoding
from neuroevo.model.faults import Faults, build
from neuroevo.model.net import Net, NetState
from neuroevo.model.network import Network

Tree = Any  # a pytree of arrays, or of their shapes and types
Weights = tuple[Tree, Any, Any]  # parameters, shift and scale


class Form(NamedTuple):
    """How a tree of arrays lies in one float32 vector."""

    structure: PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], str], ...]  # the shape and type of each

    @classmethod
    def of(cls, tree: Tree) -> "Form":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((tuple(leaf.shape), leaf.dtype.name) for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape, _ in self.leaves)

    def shapes(self) -> Tree:
        return jax.tree.unflatten(self.structure, [jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves])

    def tree(self, vectors: Any) -> Tree:
        """From `[..., size]`, of NumPy or of JAX. Each leaf keeps those leading axes."""
        leaves, end = [], 0
        for shape, dtype in self.leaves:
            start, end = end, end + math.prod(shape)
            leaves.append(vectors[..., start:end].reshape((*vectors.shape[:-1], *shape)).astype(dtype, copy=False))
        return jax.tree.unflatten(self.structure, leaves)


class Setup(NamedTuple):
    """All that is compiled in."""

    network: Network
    backend: str
    faults: Faults
    decoding: Decoding
    weights: Form  # of `Weights`


class Start(NamedTuple):
    """A net at rest, but for its encoder."""

    net: Net
    layers: tuple[layer.State, ...]
    counters: Array  # the rest of its state as one vector, so that XLA updates it in one small kernel and not in ten


def start(setup: Setup, weights: Weights) -> Start:
    net = build(setup.network, *weights, backend=setup.backend, faults=setup.faults)
    rest = net.reset()
    return Start(net, rest.layers, ravel_pytree(counters(rest))[0])


def vector(setup: Setup, weights: Weights) -> Array:
    """All of `start`, as float32."""
    return pack(start(setup, weights))


def pack(tree: Tree) -> Array:
    """All numbers of a tree, as one float32 vector."""
    return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(tree)])


def counters(state: NetState) -> NetState:
    return state._replace(layers=(), encoder=None)
