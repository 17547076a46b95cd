"""The GPU kernels, through Mosaic GPU. Each is written for one candidate, and `jax.vmap` adds the population."""

import functools
import math
from typing import Any

import jax

from neuroevo.kernels import episode
from neuroevo.kernels.layer import Spec, Unsupported
from neuroevo.kernels.pallas.batching import batch_shape

OLDEST_JAX = (0, 11, 2)
OLDEST_CARD = 8.0  # its compute capability
MOST_CANDIDATES = 65535  # CUDA's limit on the second and third axes of a grid


def why_not() -> str | None:
    """Why Mosaic GPU must not be tried here. For a card that it does not know, its compiler ends the process."""
    if jax.__version_info__ < OLDEST_JAX:
        return f"Mosaic GPU needs JAX {'.'.join(map(str, OLDEST_JAX))}, which needs Python 3.12"
    for device in jax.local_devices():
        capability = str(getattr(device, "compute_capability", OLDEST_CARD))  # a CPU, when compiling ahead of time
        if not capability[:1].isdigit() or float(capability) < OLDEST_CARD:
            return f"Mosaic GPU needs an NVIDIA card of capability {OLDEST_CARD} or more, not {capability}"
    return None


def run(spec: Spec | episode.Spec, name: str, weights: Any, state: Any, inputs: Any) -> Any:
    """Runs a layer, or whole episodes, on folded arrays."""
    if reason := why_not():
        raise Unsupported(reason)
    try:
        from neuroevo.kernels.pallas.mosaic import episodes, layers
    except ImportError as error:
        raise Unsupported(str(error)) from error
    operands, depth = (weights, state, inputs), inputs.length.ndim - 2
    if math.prod(batch_shape(operands, depth)) > MOST_CANDIDATES:
        raise Unsupported(f"the Mosaic GPU kernel takes {MOST_CANDIDATES:,} candidates at once")
    kernel: Any = episodes.run if isinstance(spec, episode.Spec) else layers.run
    with jax.enable_x64(False):
        return _over_candidates(functools.partial(kernel, spec, name), depth, *operands)


def _over_candidates(kernel: Any, depth: int, *operands: Any) -> Any:
    """Maps over the leading axes. An array has a size of 1 along those whose candidates share it."""
    if not depth:
        return kernel(*operands)
    axes = jax.tree.map(lambda array: None if len(array) == 1 else 0, operands)
    own = jax.tree.map(lambda array: array[0] if len(array) == 1 else array, operands)
    return jax.vmap(functools.partial(_over_candidates, kernel, depth - 1), axes)(*own)
