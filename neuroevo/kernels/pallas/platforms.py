"""Picks the kernel when a program is lowered, because only then is its platform known.

`lax.platform_dependent` would trace every platform's kernel, at every level of vmap. A primitive traces one, once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from neuroevo.base.errors import UsageError
from neuroevo.kernels import episode
from neuroevo.kernels.layer import Spec, Trace, Unsupported
from neuroevo.kernels.pallas import batching, mosaic, triton
from neuroevo.kernels.pallas.batching import batch_shape
from neuroevo.kernels.pallas.blocks import Options, measure
from neuroevo.kernels.pallas.launch import EPISODE_NAME, NAME

AnySpec = Spec | episode.Spec

_kernel_p = Primitive("pallas_kernel")
_kernel_p.multiple_results = True


def by_blocks(platform: str) -> Any:
    """The module of a platform's kernel that has block shapes. A CPU interprets Triton's, if this JAX has Triton."""
    if platform == "tpu" or (platform == "cpu" and not triton.is_installed()):
        from neuroevo.kernels.pallas import tpu

        return tpu
    return triton


def run(spec: AnySpec, options: Options, *operands: Any) -> Any:
    """Runs a layer, or whole episodes, on folded weights, state and inputs."""
    if options.interpret:  # the checking interpreter has effects, which must be known while tracing
        name, _, checked = options.interpret.partition("-")
        kind = "TPU v5e" if name == "tpu" else "H100"
        return _run_blocks(name, spec, options, kind, _checker() if checked else True, operands)
    leaves, structure = jax.tree.flatten(operands)
    results = _kernel_p.bind(*leaves, spec=spec, options=options, structure=structure)
    return jax.tree.unflatten(jax.tree.structure(_results(spec, *operands)), results)


def _run_on(platform: str, spec: AnySpec, options: Options, operands: Any) -> Any:
    """A GPU takes the Mosaic kernel, unless options ask for Triton's or only that one can run this."""
    if options.kernel == "mosaic" or (platform == "gpu" and options == Options()):
        try:
            return mosaic.run(spec, EPISODE_NAME if isinstance(spec, episode.Spec) else NAME, *operands)
        except Unsupported:
            if options.kernel or not triton.is_installed():
                raise
    return _run_blocks(platform, spec, options, _device_kind(platform), platform == "cpu", operands)


def _run_blocks(platform: str, spec: AnySpec, options: Options, device_kind: str, interpret: Any, operands: Any) -> Any:
    module = by_blocks(platform)
    kernel = module.run_episodes if isinstance(spec, episode.Spec) else module.run
    kernel = functools.partial(kernel, spec, options, device_kind, interpret)
    return batching.share_blocks(kernel, options.rows or module.MATRIX_ROWS, *operands)


def _checker() -> Any:
    from jax.experimental.pallas import tpu

    return tpu.InterpretParams(detect_races=True, num_cores_or_threads=2)


def _results(spec: AnySpec, weights: Any, state: Any, inputs: Any) -> Any:
    if isinstance(spec, episode.Spec):
        grid = batch_shape(weights, state.world.ndim - 2)
        return jax.tree.map(lambda value: jax.core.ShapedArray((*grid, *value.shape[-2:]), value.dtype), state)
    shapes = measure(spec, weights, state, inputs)

    def result(*shape: int) -> Any:
        return jax.core.ShapedArray((*shapes.grid, *shape), jnp.float32)

    every_tick = result(shapes.steps, spec.ticks, shapes.rows, shapes.neurons)
    readout = result(shapes.steps, shapes.rows, shapes.outputs) if shapes.outputs else None
    trace = Trace(readout, every_tick if spec.spikes else None, every_tick if spec.voltage else None)
    return jax.tree.map(lambda value: result(*value.shape[-2:]), state), trace


def _device_kind(platform: str) -> str:
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is not None:
        return str(device.device_kind)
    return str(jax.devices()[0].device_kind) if jax.default_backend() == platform else ""


def _lower(platform: str, context: Any, *operands: Any, spec: AnySpec, options: Options, structure: Any) -> Any:
    def call(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(_run_on(platform, spec, options, jax.tree.unflatten(structure, leaves)))

    try:
        return mlir.lower_fun(call, multiple_results=True)(context, *operands)
    except (Unsupported, NotImplementedError) as error:  # the caller's own handler returned long ago
        reason = str(error).partition("\n")[0].partition(". Please")[0].rstrip(".")
        raise UsageError(f"the pallas back end cannot run this: {reason}. Use --backend xla.") from error


@_kernel_p.def_abstract_eval
def _abstract(*leaves: Any, spec: AnySpec, options: Options, structure: Any) -> list[Any]:
    return jax.tree.leaves(_results(spec, *jax.tree.unflatten(structure, leaves)))


@functools.partial(jax.jit, static_argnames=("spec", "options", "structure"))
def _jitted(*leaves: Any, **params: Any) -> Any:
    return _kernel_p.bind(*leaves, **params)


@_kernel_p.def_impl
def _eager(*leaves: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(*leaves, **params)


for _name, _platform in {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}.items():
    mlir.register_lowering(_kernel_p, functools.partial(_lower, _platform), platform=_name)
