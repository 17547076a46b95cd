"""Accelerators that XLA can compile for without their being present. Use one GPU target to a process."""

import contextlib
import os
import socket
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import NamedSharding, PartitionSpec

from neuroevo.base import devices as hardware
from neuroevo.engine.evolution import Evolution
from neuroevo.kernels.layer import LowRank
from neuroevo.model import parameters
from neuroevo.model.net import build
from neuroevo.problems.task import judge


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # that a block may use
    cores: int


TPUS = {"v5e": "v5e:2x2", "v6e": "v6e:2x2"}
GPUS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 166912, 108),
    "rtx30": Card("NVIDIA GeForce RTX 3090", (8, 6), 101376, 82),
    "rtx40": Card("NVIDIA GeForce RTX 4090", (8, 9), 101376, 128),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 232448, 132),
    "b200": Card("NVIDIA B200", (10, 0), 232448, 148),
    "rtx50": Card("NVIDIA GeForce RTX 5090", (12, 0), 101376, 170),
}
GPU_CONFIG = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_core: {per_core} shared_memory_per_block_optin: {shared_bytes}
  threads_per_core_limit: 2048 core_count: {cores} fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84942979072
  cuda_compute_capability {{ major: {capability[0]} minor: {capability[1]} {features} }}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "{name}"
"""


def devices(target):
    """Four devices of a target."""
    if target in GPUS:
        card = GPUS[target]
        features = "feature_extension: ACCELERATED_FEATURES" if card.capability >= (9, 0) else ""
        config = GPU_CONFIG.format(per_core=card.shared_bytes + 1024, features=features, **card._asdict())
        return topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x4").devices
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not os.environ.get("TPU_SKIP_MDS_QUERY"):
        raise SystemExit("libtpu asks a cloud metadata server. Load it only as .ci/accelerators does.")
    return topologies.get_topology_desc(TPUS[target], "tpu").devices


@contextlib.contextmanager
def on(chosen):
    """Makes the devices' kind known to JAX. Yields a function that puts the shapes of a pytree on them."""
    mesh = hardware.mesh(chosen)
    sharding = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        yield lambda tree: jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def lower_generation(task, network, strategy, chosen, backend="pallas"):
    """The whole generation step, ready to compile for these devices."""
    generation = Evolution(task, network, strategy, backend=backend, devices=chosen)
    with on(chosen):
        return generation.lower()


def lower_fitness(task, network, rank, chosen, population=32, backend="pallas"):
    """The fitness of a population: a generation without its strategy, which takes longer to compile than the rest."""

    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, np.float32)

    def one(own, bases, key, data):
        params = {name: LowRank(bases[name], *x) if name in bases else x for name, x in own.items()}
        net = build(network, params, np.zeros(task.inputs), np.ones(task.inputs), backend=backend)
        return judge(task, net, jax.random.wrap_key_data(key), data)[0]

    shapes = {name: row.shape for name, row in parameters.table(network, task.inputs, task.outputs).items()}
    bases = {name: floats(*shape) for name, shape in shapes.items() if len(shape) == 2 and 0 < rank < min(shape)}
    own = {name: floats(population, *shape) for name, shape in shapes.items()}
    own |= {
        name: (floats(population, x.shape[0], rank), floats(population, rank, x.shape[1])) for name, x in bases.items()
    }
    arguments = own, bases, np.zeros(2, np.uint32), task.data and task.data["train"]
    with on(chosen) as put:
        return jax.jit(jax.vmap(one, (0, None, None, None))).lower(*put(arguments))
