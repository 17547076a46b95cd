"""Brings a program's many scalars to Python together. One at a time, they would take a tenth of a short generation."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

Tree = Any  # a pytree of scalars


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacked:
    """The scalars of a tree, as one vector for each type."""

    vectors: dict[str, Array]
    types: tuple[str, ...] = field(metadata={"static": True})  # of each leaf
    structure: PyTreeDef = field(metadata={"static": True})


def stack(tree: Tree) -> Stacked:
    """For the end of a compiled program."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    types = tuple(leaf.dtype.name for leaf in leaves)
    vectors = {name: jnp.stack([x.reshape(()) for x in leaves if x.dtype.name == name]) for name in sorted(set(types))}
    return Stacked(vectors, types, structure)


def numbers(stacked: Stacked) -> Tree:
    """The tree with Python numbers."""
    values = {name: iter(np.asarray(vector).tolist()) for name, vector in stacked.vectors.items()}
    return jax.tree.unflatten(stacked.structure, [next(values[name]) for name in stacked.types])


def outline(stacked: Stacked) -> Tree:
    """The tree with a type's name in place of each scalar. `stacked` may hold shapes alone."""
    return jax.tree.unflatten(stacked.structure, stacked.types)
