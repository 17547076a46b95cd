"""The episode op on the `pallas` back end. A call takes the same way as a layer's, to `closed_loop`."""

import functools

import jax
import jax.numpy as jnp

from neuroevo.kernels import pallas
from neuroevo.kernels.episode import Inputs, Spec, State
from neuroevo.kernels.layer import Layer, Unsupported
from neuroevo.kernels.pallas import batching, blocks, closed_loop, platforms

# All of the state must stay in a GPU's registers. Beyond these sizes a step takes longer than its launches anyway.
WIDEST_LAYER, MOST_NEURONS, MOST_WORDS, MOST_OUTPUTS = 512, 1024, 512, 64


def check(spec: Spec) -> None:
    for cell in spec.cells:
        pallas.check(cell)
    limits = [
        ("a layer has {:,} neurons", max(spec.sizes), WIDEST_LAYER),
        ("the network has {:,} neurons", sum(spec.sizes), MOST_NEURONS),
        ("the network has {:,} outputs", spec.outputs, MOST_OUTPUTS),
        ("an episode carries {:,} numbers", len(spec.world), MOST_WORDS),
    ]
    for clause, size, most in limits:
        if size > most:
            raise Unsupported(f"{clause.format(size)}, and the kernel for whole episodes holds {most:,}")
    closed_loop.check_program(spec.sense)
    closed_loop.check_program(spec.act)


def run(spec: Spec, layers: tuple[Layer, ...], state: State, inputs: Inputs, options: str = "") -> State:
    kernel = batching.batched(functools.partial(platforms.run, spec, blocks.parse(options)))
    length = jnp.asarray(inputs.length, jnp.int32)
    if inputs.noise is not None:
        length = jnp.minimum(length, len(inputs.noise))
    return kernel(jax.tree.map(jnp.asarray, batching.lean(layers)), state, Inputs(inputs.noise, length))
