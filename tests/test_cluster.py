"""Several processes as one run. All of them are on loopback."""

import contextlib
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from run_helpers import TINY, compiling_once, ended, history, neuroevo, python, result, wait_for

import neuroevo as ne
from neuroevo.cluster import joining, relay
from neuroevo.cluster.joining import Membership

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
LOST = [(status, relay.MESSAGE + "\n") for status in (1, -signal.SIGABRT)]  # JAX may notice first, and abort
FROM_PYTHON = """
import errno, sys, jax
from unittest import mock
import neuroevo as ne

address, rank, task, out = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
for options in ({"out": task}, {"out": out, "seed": int(rank)}, {"out": out}):
    try:
        with mock.patch("neuroevo.runs.checkpoint.save", side_effect=OSError(errno.ENOSPC, "No space left")):
            ne.evolve(task, **options)
    except Exception as error:
        print("caught", error)
print("score", ne.resume(out, quiet=True).result["test_score"])
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def pair(*arguments, **environment):
    """Two commands, with two devices and one."""
    command = ["-m", "neuroevo", *arguments, "--coordinator", free_address(), "--processes", 2, "--rank"]
    with python(*command, 0, **environment) as first, python(*command, 1, devices=1, **environment) as second:
        yield first, second


@pytest.mark.parametrize(
    ("flags", "environment", "membership"),
    [
        ({}, {}, None),
        ({}, {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # the batch script itself
        ({}, STEP | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"processes": 1}, STEP, None),
        ({"rank": None}, STEP, Membership("localhost:61449", 4, 3)),
        ({}, STEP | {"SLURM_STEP_NODELIST": "r[1-2]n[07,09-12],x"}, Membership("r1n07:61449", 4, 3)),
        ({}, STEP | {"CUDA_VISIBLE_DEVICES": "0,1"}, Membership("localhost:61449", 4, 3, gpu=1)),
        ({}, STEP | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_NUM_NODES": "4"}, Membership("localhost:61449", 4, 3)),
        ({"coordinator": "[::1]:9"}, STEP, Membership("[::1]:9", 4, 3)),
    ],
)
def test_the_membership_from_flags_and_slurm(flags, environment, membership):
    assert joining.find_membership(flags, environment) == membership


@pytest.mark.parametrize(
    "change", [{"coordinator": "localhost"}, {"coordinator": "localhost:0"}, {"rank": 2}, {"processes": 0}]
)
def test_a_wrong_flag(change):
    with pytest.raises(ne.UsageError, match=f"--{next(iter(change))} must be"):
        joining.find_membership({"coordinator": "localhost:9", "processes": 2, "rank": 0} | change, {})


def test_a_port_in_use():
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as server,
        pytest.raises(ne.UsageError, match="listen"),
    ):
        joining.join(Membership(f"127.0.0.1:{server.getsockname()[1]}", 2, 0))


def test_the_relay_passes_on_all_but_the_story_of_a_lost_peer():
    kept = b"E0101 12:00 cuda.cc:1] a driver's complaint\n"
    lines = b"E0101 12:00 coordination_service.cc:1] late\nmore\n" + kept + 2 * (relay.FATAL + b"\ntrace\n")
    shown = subprocess.run([sys.executable, "-I", "-S", relay.__file__], input=lines, capture_output=True).stderr
    assert shown == kept + relay.MESSAGE.encode() + b"\n"


@pytest.mark.slow
def test_two_processes_match_one_survive_a_loss_and_resume_as_one(tmp_path):
    run, flags = tmp_path / "run", ["--generations", 10**6, "--checkpoint-seconds", 0]
    with pair("run", TINY, "--out", run, *flags, "--strategy.horizon", 12) as (first, second):
        wait_for(run, 4, first)
        first.kill()
        assert ended(second) in LOST
    with pair("resume", run) as (first, second):
        wait_for(run, len(history(run)) + 2, first)
        second.terminate()
        for status, output in map(ended, (first, second)):
            assert status == 128 + signal.SIGTERM and output.endswith(f"neuroevo resume {run}\n"), output
    total = len(history(run)) + 4
    with compiling_once():
        assert neuroevo("resume", run, "--generations", total) == 0
        assert neuroevo("run", TINY, "--out", tmp_path / "one") == 0
    together, alone = history(run), history(tmp_path / "one")
    assert [line["generation"] for line in together] == list(range(1, total + 1))
    # The first candidates are the same. After that, the order of a sum over devices moves the last bits.
    assert together[0] == alone[0]
    np.testing.assert_allclose(*([line["fitness_mean"] for line in x[:4]] for x in (together, alone)), rtol=1e-4)


@pytest.mark.slow
def test_a_frozen_peer_ends_the_run(tmp_path):
    task = tmp_path / "tiny.py"
    task.write_text(
        TINY.read_text() + "import jax, signal\njax.process_index() and signal.raise_signal(signal.SIGSTOP)"
    )
    with pair("run", task, "--out", tmp_path / "run", NEUROEVO_PEER_SECONDS="6") as (first, _):
        assert ended(first) in LOST


@pytest.mark.slow
def test_from_python_every_process_gets_the_failure_or_the_run(tmp_path):
    address = free_address()
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(python("-c", FROM_PYTHON, address, r, TINY, tmp_path, devices=1)) for r in "01"]
        for status, output in map(ended, children):
            assert status == 0, output
            for expected in (
                "is a file",
                "but [1] in process 1",
                "No space left",
                f"score {result(tmp_path)['test_score']}",
            ):
                assert expected in output
    assert result(tmp_path)["processes"] == 2
