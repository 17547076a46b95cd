"""Several processes compile one program, and run a data task. All of them are on loopback."""

import contextlib

import numpy as np
import pytest
from run_helpers import ended, free_address, history, neuroevo, python, result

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


@pytest.mark.slow
def test_a_data_task_under_mpirun_is_the_run_of_one_process_and_caches_no_program(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 5, 3)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=x[:, :, 0].mean(1) > 0)
    flags = ["dataset", "--task.train", tmp_path / "data.npz", "--task.batch", 8, "--generations", 4]
    flags += ["--network.hidden", 8, "--network.ticks", 2, "--strategy.population", 6]
    command = ["-m", "neuroevo", "run", *flags, "--out", tmp_path / "two", "--coordinator", free_address()]
    shared = {"OMPI_COMM_WORLD_SIZE": "2", "NEUROEVO_CACHE": str(tmp_path / "cache")}
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(python(*command, devices=1, OMPI_COMM_WORLD_RANK=r, **shared)) for r in "01"]
        for status, output in map(ended, children):
            assert status == 0, output
    assert all(path.name.startswith("kernel-") for path in (tmp_path / "cache").glob("*"))  # ours, and none of JAX's

    assert neuroevo("run", *flags, "--out", tmp_path / "one") == 0  # also on two devices, so even the last bits agree
    assert history(tmp_path / "two") == history(tmp_path / "one")
    together, alone = result(tmp_path / "two"), result(tmp_path / "one")
    assert (together["processes"], together["test_score"]) == (2, alone["test_score"])
