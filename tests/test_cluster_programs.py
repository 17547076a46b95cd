"""Several processes compile one program, and run a data task. All of them are on loopback."""

import contextlib

import pytest
from run_helpers import ended, python
from test_cluster import free_address

LOWER = """
import hashlib, sys, jax
import jax.numpy as jnp
from neuroevo.base import devices, machine

address, rank, memory = sys.argv[1:]
machine.memory = lambda: int(memory)
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
for chosen in (devices.available(), devices.local()):
    over = devices.mesh(chosen)
    work = lambda members: devices.spread(lambda _, x: jnp.sin(x * jnp.ones(2**14)).sum(), (), members, over)
    text = jax.jit(work).lower(jax.ShapeDtypeStruct((64,), jnp.float32)).as_text()
    print("program", hashlib.sha256(text.encode()).hexdigest(), devices.least_memory(over))
"""


@pytest.mark.slow
def test_processes_that_are_told_different_memory_sizes_lower_the_same_program():
    address, sizes = free_address(), [2**30, 2**21]
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(python("-c", LOWER, address, *told, devices=1)) for told in enumerate(sizes)]
        outputs = [ended(child)[1] for child in children]
    programs = [[line.split()[1:] for line in text.splitlines() if line.startswith("program")] for text in outputs]
    assert [len(lines) for lines in programs] == [2, 2], outputs
    (shared, own), (other_shared, other_own) = programs
    assert shared == other_shared and int(shared[1]) == min(sizes)
    assert own[0] != other_own[0]  # on its own, each does size its chunks otherwise
