"""The kinds of NIR node that are read, and their numbers."""

from typing import Any, TypeAlias

import numpy as np

from neuroevo.base.errors import UsageError

# `nir` is an optional package, so its classes cannot be named here.
Node: TypeAlias = Any
Graph: TypeAlias = Any

NODE_OF = {"lif": "LIF", "cuba": "CubaLIF", "li": "LI"}  # for each of our neurons
SPIKING = ("LIF", "CubaLIF", "IF")
STATEFUL = {"LIF": "lif", "CubaLIF": "cuba", "IF": "lif", "LI": "li"}  # with our neuron for each
WIRING = ("Affine", "Linear", "Scale", "Delay", "Flatten", "Input", "Output")


def kind(node: Node) -> str:
    return type(node).__name__


def values(node: Node, field: str, default: float | None = None) -> np.ndarray:
    """A field as a float64 vector. `default` serves where the node has no such field."""
    value = getattr(node, field, None)
    if value is not None and np.iscomplexobj(value):
        raise UsageError(f"the {field} of one of its {kind(node)} nodes is complex.")
    vector = np.asarray(default if value is None else value, float).ravel()
    if not np.isfinite(vector).all():
        raise UsageError(f"the {field} of one of its {kind(node)} nodes is not finite.")
    return vector


def matrix(node: Node) -> np.ndarray:
    """The weight of an Affine or Linear node, as `[pre, post]`."""
    *stack, post, pre = np.shape(node.weight)
    if np.prod(stack) != 1:
        raise UsageError(f"a weight of shape {[*stack, post, pre]} is a stack of matrices. Only one is read.")
    return values(node, "weight").reshape(post, pre).T
