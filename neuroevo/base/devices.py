"""Which devices a run uses, and how work is spread over them."""

import contextlib
import functools
import os
import socket
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array, Device
from jax.extend.backend import register_backend_factory
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from neuroevo.base import hoisting, machine

AXIS = "population"
ALIKE = "alike"  # the axis of cores that all run one function on the same arguments
CPU_CHUNK_BYTES = 2**23  # about what a core's cache holds
SHARED_BYTES = 2**21  # of all members, or all results, that every core may hold
ASSUMED_BYTES = 2**34  # of an accelerator that does not tell

# Each is a pytree of arrays.
Tree = TypeVar("Tree")
Fixed = TypeVar("Fixed")
Members = TypeVar("Members")  # one member of a population, or with a leading axis on every leaf, several
Weights = TypeVar("Weights")
Result = TypeVar("Result")

MapChunks = Callable[[Callable[[Any], Any], Any, Any], Any]  # like `kernels.events.taking.map_chunks`


def memory(device: Device) -> int:
    """The bytes that a device of this process can use. CPU devices share the machine's."""
    if device.platform == "cpu":
        return machine.memory()
    with contextlib.suppress(Exception):  # a device that is only described, for compiling, has no statistics
        return device.memory_stats()["bytes_limit"]
    return ASSUMED_BYTES


def least_memory(over: Mesh) -> int:
    """The bytes of the mesh's smallest device. All processes get one answer, so it may shape a program that they share.

    Processes that compile different programs wait for each other, and XLA's autotuner does so for a day.
    """
    if jax.process_count() > 1 and over.is_multi_process:
        return _agreed_memory(over)
    return min(map(memory, over.devices.flat))


@functools.cache
def _agreed_memory(over: Mesh) -> int:
    """A process can read the memory of its own devices alone, so each gives those, and all take the minimum."""
    own = [jax.device_put(np.array([memory(device)], np.float32), device) for device in over.local_devices]
    sizes = jax.make_array_from_single_device_arrays((over.size,), NamedSharding(over, PartitionSpec(AXIS)), own)
    return int(jax.jit(jnp.min, out_shardings=NamedSharding(over, PartitionSpec()))(sizes))


def local() -> list[Device]:
    """The devices of this process."""
    return [device for device in available() if device.process_index == jax.process_index()]


def require_memory(each: float, subject: str, mend: str) -> None:
    """Refuses work that needs `each` bytes on every device of this process, if there are fewer."""
    first = local()[0]
    sharing = len(local()) if first.platform == "cpu" else 1
    machine.require_memory(each * sharing, subject, mend, present=memory(first))


def options_for(over: Mesh, quickly: bool) -> dict[str, int | str]:
    """XLA's, for a run's program. On a CPU, `quickly` halves the wait by optimising XLA's own loops less."""
    if over.devices.flat[0].platform != "cpu":
        return {}
    # XLA aborts the process if one CPU device waits long for another, as it does when their episodes differ.
    limits = (f"xla_cpu_collective_call_{name}_seconds" for name in ("terminate_timeout", "warn_stuck"))
    options: dict[str, int | str] = dict.fromkeys(limits, 10**6)
    if quickly:
        options |= {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": machine.cores()}
    if quickly and _are_cores(over) and over.size >= machine.cores():  # no core is free to take a part of a loop
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if quickly and jaxlib.__version__.startswith("0.10."):  # later series have only the newer, slower emitters
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def compile_for(lowered: Lowered, over: Mesh, quickly: bool) -> Compiled:
    options = options_for(over, quickly)
    try:
        return lowered.compile(options or None)  # type: ignore[arg-type]
    except jax.errors.JaxRuntimeError as error:
        if not any(name in str(error) for name in options):  # a later XLA may not know one of them
            raise
        return lowered.compile()


def planned_bytes(compiled: Compiled) -> int:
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
    if jax.distributed.is_initialized() and jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        with contextlib.suppress(RuntimeError):
            register_backend_factory("cpu", _cpu_among_peers, fail_quietly=False)


def _cpu_among_peers() -> object:
    """CPU devices that listen where this host reaches the coordinator: on loopback, if the coordinator is there.

    JAX's own listen on the address of the host's name, which may be open to a network, or out of the peers' reach.
    """
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    state = distributed.global_state
    host, _, port = str(state.coordinator_address).rpartition(":")
    family, kind, *_, place = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, kind) as route:
        route.connect(place)  # it sends nothing
        own = route.getsockname()[0]
    return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(state.client, hostname=own))


@functools.cache
def available() -> Sequence[Device]:
    """The devices of all processes."""
    claim_cores()
    if jax.default_backend() == "cpu" and not _count_was_chosen() and machine.cores() > 1:
        warnings.warn(
            f"JAX started before neuroevo could claim the cores, so 1 of {machine.cores()} is used. To use all, call "
            f"jax.config.update('jax_num_cpu_devices', {machine.cores()}) before anything else of JAX.",
            stacklevel=2,
        )
    return jax.devices()


def mesh(devices: Sequence[Device]) -> Mesh:
    """These devices along the population's axis. If they are of several processes, each of those must call this."""
    over = Mesh(np.array(devices), (AXIS,))
    least_memory(over)  # agreed now, and not during a trace that may fail in one process alone
    return over


def replicate(tree: Tree, over: Mesh) -> Tree:
    """Puts arrays that every process holds on all devices. `jax.device_put` would send them round to compare them."""
    everywhere = NamedSharding(over, PartitionSpec())
    if not over.is_multi_process:
        return jax.device_put(tree, everywhere)

    def assemble(x: Array | np.ndarray) -> Array:
        copies = [jax.device_put(x, device) for device in over.local_devices]
        return jax.make_array_from_single_device_arrays(copies[0].shape, everywhere, copies)

    return jax.tree.map(assemble, tree)


def _count(members: object) -> int:
    return len(jax.tree.leaves(members)[0])


def _pad(members: Members, multiple: int) -> Members:
    """Repeats the first member until their number is a multiple of `multiple`."""
    extra = -_count(members) % multiple
    return jax.tree.map(lambda x: jnp.concatenate([x, x[np.zeros(extra, int)]]), members) if extra else members


def _chunk_bytes(over: Mesh) -> int:
    share = least_memory(over) // 4
    return min(share, CPU_CHUNK_BYTES) if over.devices.flat[0].platform == "cpu" else share


def _are_cores(over: Mesh) -> bool:
    """Only the cores of one machine pass results to each other faster than they compute them."""
    return over.size > 1 and over.devices.flat[0].platform == "cpu" and not over.is_multi_process


def alike(function: Callable[..., Result], over: Mesh) -> Callable[..., Result]:
    """`function` on every device, since a kernel cannot be split for it. Cores divide any `divided_map` in it."""
    over = Mesh(over.devices, (ALIKE,)) if _are_cores(over) else over
    return jax.shard_map(function, mesh=over, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)


def divided_map(function: Callable[[Array], Result], rows: Array) -> Result:
    """`jax.lax.map(function, rows)`. Under `alike`, each core takes a share of the rows, and all get the results."""
    if ALIKE not in jax.sharding.get_abstract_mesh().manual_axes or len(rows) == 1:
        return jax.lax.map(function, rows)
    cores = jax.lax.axis_size(ALIKE)
    own = _pad(rows, cores).reshape(cores, -1, *rows.shape[1:])[jax.lax.axis_index(ALIKE)]
    results = jax.lax.all_gather(jax.lax.map(function, own), ALIKE, tiled=True)
    return jax.tree.map(lambda x: x[: len(rows)], results)


def spread(
    function: Callable[[Fixed, Members], Result],
    fixed: Fixed,
    members: Members,
    over: Mesh,
    chunk: int | None = None,
    shared_map: MapChunks | None = None,
) -> Result:
    """`function(fixed, member)` for each member: shard over devices, map over chunks, vmap within a chunk.

    Args:
        function: of one member. What depends on no member is computed once a device, or divided among a CPU's cores.
        fixed: what all members share.
        members: every leaf is [members, ...]. Their number need not be a multiple of the devices'.
        over: from `mesh`.
        chunk: members at once. By default, what fits a CPU's cache or a quarter of the smallest device's memory.
        shared_map: with it, a CPU's cores take chunks as they become free, and not equal shares.

    Returns:
        The results, with every leaf [members, ...].
    """
    budget, cores, total = _chunk_bytes(over), _are_cores(over), _count(members)
    members = _pad(members, over.size)
    each = _count(members) // over.size
    may_take = shared_map is not None and _all_may_hold(members, over)

    def share(fixed: Fixed, members: Members) -> tuple[Result | None, Result | None]:
        """This device's results, or else those of all."""
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), members)
        stages = hoisting.split(function, fixed, one, AXIS if cores else None)
        limit = min(each, chunk or max(1, budget // max(stages.late_bytes, 1)))
        size = min(range(limit, limit // 2, -1), key=lambda size: -each % size)  # padding is wasted work
        late = jax.vmap(functools.partial(stages.late, stages.early(fixed)))

        def own(x: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * each, each)

        if shared_map and may_take and total * _bytes(stages.results) <= SHARED_BYTES:
            if size < each:
                results = shared_map(late, _chunks(members, size), stages.results)
            else:  # one sum for all leaves, since the cores wait for each other at every exchange
                places = jnp.arange(over.size) == jax.lax.axis_index(AXIS)
                place = jax.vmap(lambda is_own, x: jnp.where(is_own, x, 0), (0, None))
                results = jax.tree.map(lambda x: place(places, x), late(jax.tree.map(own, members)))
                results = jax.lax.psum(results, AXIS)
            return None, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)
        results = jax.lax.map(late, _chunks(jax.tree.map(own, members) if may_take else members, size))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:each], results), None

    specs = PartitionSpec(), PartitionSpec() if may_take else PartitionSpec(AXIS)
    out_specs = PartitionSpec(AXIS), PartitionSpec()
    shares, whole = jax.shard_map(share, mesh=over, in_specs=specs, out_specs=out_specs, check_vma=False)(
        fixed, members
    )
    return jax.tree.map(lambda x: x[:total], shares if whole is None else whole)


def _bytes(tree: object) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _all_may_hold(members: object, over: Mesh) -> bool:
    return _are_cores(over) and _bytes(members) <= SHARED_BYTES


def on_every_core(members: Members, over: Mesh) -> Members:
    """For a `spread` with a `shared_map`. XLA would otherwise have each core make a part, and then exchange those."""
    everywhere = NamedSharding(over, PartitionSpec())
    return jax.lax.with_sharding_constraint(members, everywhere) if _all_may_hold(members, over) else members


def _chunks(members: Members, size: int) -> Members:
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), _pad(members, size))


def population_sum(function: Callable[[Members, Weights], Result], members: Members, weights: Weights) -> Result:
    """`function(members, weights)`, which must be a weighted sum over their leading axis, on all devices at once.

    For use in a strategy's `tell`: each device sums its share, and only the sums travel.
    """
    over = jax.sharding.get_abstract_mesh()
    if AXIS not in over.axis_names:
        return function(members, weights)
    # Every device has all weights. Left to itself, XLA would split their computation and exchange the parts.
    weights = jax.lax.with_sharding_constraint(weights, PartitionSpec())
    extra = -_count(members) % over.size
    weights = jax.tree.map(lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)), weights)
    return jax.shard_map(
        lambda *shares: jax.lax.psum(function(*shares), AXIS),
        in_specs=PartitionSpec(AXIS),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(_pad(members, over.size), weights)
