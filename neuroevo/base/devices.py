"""Which devices a run uses, and how work is spread over them."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from neuroevo.base import hoisting, machine

AXIS = "population"
CPU_CHUNK_BYTES = 2**23


def memory(device: Any) -> int:
    """The bytes that a device can use. CPU devices share the machine's."""
    if device.platform != "cpu":
        with contextlib.suppress(Exception):  # a device that is only described, for compiling, has no statistics
            return device.memory_stats()["bytes_limit"]
        return 2**34
    return machine.memory()


def local() -> list[Any]:
    """The devices of this process."""
    return [device for device in available() if device.process_index == jax.process_index()]


def require_memory(each: float, subject: str, mend: str) -> None:
    """Refuses work that needs `each` bytes on every device of this process, if there are fewer."""
    first = local()[0]
    sharing = len(local()) if first.platform == "cpu" else 1
    machine.require_memory(each * sharing, subject, mend, present=memory(first))


def compile_patiently(lowered: Any) -> Any:
    """XLA aborts the process if one CPU device waits long for another, as it does when their episodes differ."""
    limits = {f"xla_cpu_collective_call_{name}_seconds": 10**6 for name in ("terminate_timeout", "warn_stuck")}
    try:
        return lowered.compile(limits)
    except jax.errors.JaxRuntimeError as error:
        if "xla_cpu_collective_call" not in str(error):  # a later XLA may not know these options
            raise
        return lowered.compile()


def planned_bytes(compiled: Any) -> int:
    """What a compiled program needs on each device: arguments, results and temporaries."""
    use = compiled.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes if use else 0


def _count_was_chosen() -> bool:
    return jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")  # type: ignore[attr-defined]


def claim_cores() -> None:
    """Makes each core a JAX device, unless the user has chosen a count or JAX has started already."""
    if not _count_was_chosen():
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", machine.cores())


@functools.cache
def available() -> Sequence[Any]:
    claim_cores()
    if jax.default_backend() == "cpu" and not _count_was_chosen() and machine.cores() > 1:
        warnings.warn(
            f"JAX started before neuroevo could claim the cores, so 1 of {machine.cores()} is used. To use all, call "
            f"jax.config.update('jax_num_cpu_devices', {machine.cores()}) before anything else of JAX.",
            stacklevel=2,
        )
    return jax.devices()


def mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def replicate(tree: Any, over: Mesh) -> Any:
    """Puts arrays that every process holds on all devices. `jax.device_put` would send them round to compare them."""
    everywhere = NamedSharding(over, PartitionSpec())
    if not over.is_multi_process:
        return jax.device_put(tree, everywhere)

    def assemble(x: Any) -> jax.Array:
        copies = [jax.device_put(x, device) for device in over.local_devices]
        return jax.make_array_from_single_device_arrays(copies[0].shape, everywhere, copies)

    return jax.tree.map(assemble, tree)


def _count(members: Any) -> int:
    return len(jax.tree.leaves(members)[0])


def _pad(members: Any, multiple: int) -> Any:
    extra = -_count(members) % multiple
    return jax.tree.map(lambda x: jnp.concatenate([x, x[np.zeros(extra, int)]]), members) if extra else members


def spread(function: Callable[[Any, Any], Any], fixed: Any, members: Any, over: Mesh, chunk: int | None = None) -> Any:
    """`function(fixed, member)` for each member: shard over devices, map over chunks, vmap within a chunk.

    What depends on no member is computed once a device. A chunk is what fits a CPU's cache, or a share of an
    accelerator's memory, unless `chunk` gives its size.
    """
    device = over.devices.flat[0]
    budget = CPU_CHUNK_BYTES if device.platform == "cpu" else memory(device) // 4

    def share(fixed: Any, members: Any) -> Any:
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), members)
        stages, count = hoisting.split(function, fixed, one), _count(members)
        limit = min(count, chunk or max(1, budget // max(stages.late_bytes, 1)))
        size = min(range(limit, limit // 2, -1), key=lambda size: -count % size)  # padding is wasted work
        chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), _pad(members, size))
        results = jax.lax.map(jax.vmap(functools.partial(stages.late, stages.early(fixed))), chunks)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

    specs = PartitionSpec(), PartitionSpec(AXIS)
    results = jax.shard_map(share, mesh=over, in_specs=specs, out_specs=specs[1], check_vma=False)
    return jax.tree.map(lambda x: x[: _count(members)], results(fixed, _pad(members, over.size)))


def population_sum(function: Callable[[Any, Any], Any], members: Any, weights: Any) -> Any:
    """`function(members, weights)`, which must be a weighted sum over their leading axis, on all devices at once.

    For use in a strategy's `tell`: each device sums its share, and only the sums travel.
    """
    over = jax.sharding.get_abstract_mesh()
    if AXIS not in over.axis_names:
        return function(members, weights)
    extra = -_count(members) % over.size
    weights = jax.tree.map(lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)), weights)
    return jax.shard_map(
        lambda *shares: jax.lax.psum(function(*shares), AXIS),
        in_specs=PartitionSpec(AXIS),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(_pad(members, over.size), weights)
