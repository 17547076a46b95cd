"""A policy's answers to a user's observations and examples."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base.errors import UsageError
from neuroevo.data import Examples, as_examples
from neuroevo.model.batches import Split, as_split, map_examples, respond
from neuroevo.model.decoding import Decoding
from neuroevo.model.net import Net, NetState
from neuroevo.model.observations import Observation

Inputs = ArrayLike | Sequence[ArrayLike] | Examples  # or any other source that `as_examples` reads


@functools.partial(jax.jit, static_argnums=1)
def step(net: Net, decoding: Decoding, state: NetState, observation: Observation) -> tuple[NetState, Array]:
    x, size = decoding.flatten(observation), net._shift.size
    if x.size != size:
        raise UsageError(
            f"the policy takes one observation of {size} numbers, but got {x.size}. Use jax.vmap for more."
        )
    state, readout = net.step(state, x)
    return state, decoding.act(readout)


def predict(net: Net, decoding: Decoding, x: Inputs) -> np.ndarray:
    """Labels `[N]` or values `[N, O]`. Where the readout is not pooled, `[N, T]` or `[N, T, O]`."""
    is_arrays = isinstance(x, list | tuple | np.ndarray | Array)
    examples = as_examples((x, None) if is_arrays else x, "x", bin_width=decoding.bin_width)
    check_bins(decoding, examples.bin_width)
    if examples.channels != net._shift.size:
        raise UsageError(f"the policy takes {net._shift.size} channels, but x has {examples.channels}.")
    outputs = np.asarray(_outputs(net, decoding, as_split(examples)._replace(y=None)))
    if decoding.labels is None:
        return decoding.value(outputs)
    return np.asarray(decoding.labels)[outputs.argmax(-1)]


def check_bins(decoding: Decoding, bin_width: float | None) -> None:
    """Refuses events in bins of another width than the policy evolved on."""
    if decoding.bin_width and bin_width not in (None, decoding.bin_width):
        raise UsageError(f"the policy evolved on other bins. Read the file with bin_width={decoding.bin_width!r}.")


@functools.partial(jax.jit, static_argnums=1)
def _outputs(net: Net, decoding: Decoding, split: Split) -> Array:
    return map_examples(lambda example: respond(net, decoding, net._shift.size, example)[0], split)
