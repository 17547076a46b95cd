"""A policy's answers to a user's observations and examples."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base.errors import UsageError
from neuroevo.data import Examples, Recipe, prepare_inputs
from neuroevo.model.batches import Split, as_split, map_examples, respond
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Net, NetState, is_exact
from neuroevo.model.observations import Observation

Inputs = ArrayLike | Sequence[ArrayLike] | Examples  # or anything else that `prepare_inputs` reads


def step(net: Net, decoding: Decoding, state: NetState, observation: Observation) -> tuple[NetState, Array]:
    """The next state and the action. What float32 cannot hold is computed on the host."""
    if decoding.origin is not None:
        observation = _from_origin(observation, decoding.origin)
    state, result = _step(net, decoding, state, observation)
    if decoding.needs_float64:
        return state, decoding.value(result if isinstance(result, jax.core.Tracer) else np.asarray(result))
    return state, result


@functools.partial(jax.jit, static_argnums=1)
def _step(net: Net, decoding: Decoding, state: NetState, observation: Observation) -> tuple[NetState, Array]:
    x = decoding.flatten(observation)
    _check_size(net._shift.size, x.size)
    state, readout = net.step(state, x)
    return state, readout if decoding.needs_float64 else decoding.act(readout, exact=is_exact(net))


def _check_size(size: int, given: int) -> None:
    if given != size:
        raise UsageError(f"the policy takes one observation of {size} numbers, but got {given}. Use jax.vmap for more.")


def _from_origin(observation: Observation, origin: tuple[float, ...]) -> np.ndarray:
    leaves = jax.tree.leaves(observation)
    if any(isinstance(leaf, jax.core.Tracer) or np.asarray(leaf).dtype == np.float32 for leaf in leaves):
        raise UsageError(
            "this policy evolved on inputs that float32 cannot tell apart. Pass NumPy's float64, outside jax.jit."
        )
    x = np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float)
    _check_size(len(origin), x.size)
    return (x - origin).astype(np.float32)


def predict(net: Net, decoding: Decoding, x: Inputs) -> np.ndarray:
    """Labels `[N]` or values `[N, O]`. Where the readout is not pooled, `[N, T]` or `[N, T, O]`.

    The labels of sequences of several lengths are N arrays, each as long as its sequence.
    """
    examples = prepare_inputs(x, decoding.recipe or Recipe(bin_width=decoding.bin_width), net._shift.size)
    outputs = np.asarray(_outputs(net, decoding, as_split(examples)._replace(y=None)))
    if decoding.labels is None:
        return decoding.value(outputs)
    labels = np.asarray(decoding.labels)[outputs.argmax(-1)]
    if labels.ndim == 2 and examples.lengths.min() < labels.shape[1]:  # padding gets no label
        return np.fromiter((row[:length] for row, length in zip(labels, examples.lengths, strict=True)), object)
    return labels


@functools.partial(jax.jit, static_argnums=1)
def _outputs(net: Net, decoding: Decoding, split: Split) -> Array:
    return map_examples(lambda example: respond(net, decoding, net._shift.size, example)[0], split)
