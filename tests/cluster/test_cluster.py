"""Several processes as one run. All of them are on loopback."""

import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from run_helpers import TINY, compiling_once, ended, free_address, history, neuroevo, pair, python, result, wait_for

import neuroevo as ne
from neuroevo.cluster import join, relay
from neuroevo.cluster.join import Membership

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
IN_STEP = Membership("localhost:61449", 4, 3, one_host=False, launcher="srun")
ON_ONE_NODE = STEP | {"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NODELIST": "node7"}
PTY = STEP | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{k}": v for k, v in dict(SIZE="8", RANK="5", LOCAL_SIZE="4", LOCAL_RANK="1").items()}
MPICH = {"PMI_SIZE": "8", "PMI_RANK": "5", "MPI_LOCALNRANKS": "8", "MPI_LOCALRANKID": "5"}
LOST = [(status, relay.MESSAGE + "\n") for status in (1, -signal.SIGABRT)]  # JAX may notice first, and abort
FROM_PYTHON = """
import errno, sys, jax
from pathlib import Path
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


@pytest.mark.parametrize(
    ("flags", "environment", "membership"),
    [
        ({}, {}, None),
        ({}, {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # the batch script itself
        ({}, STEP | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"processes": 1}, STEP, None),
        ({"rank": None}, STEP, IN_STEP),
        ({}, STEP | {"SLURM_STEP_NODELIST": "r[1-2]n[07,09-12],x"}, IN_STEP._replace(coordinator="r1n07:61449")),
        ({}, STEP | {"CUDA_VISIBLE_DEVICES": "0,1"}, IN_STEP._replace(gpu=1)),
        ({}, STEP | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_NUM_NODES": "4"}, IN_STEP),
        ({}, STEP | {"SLURM_STEP_NUM_NODES": "1"}, IN_STEP._replace(one_host=True)),
        ({}, ON_ONE_NODE, IN_STEP._replace(coordinator="127.0.0.1:61449", one_host=True)),
        ({}, PTY, None),
        ({}, PTY | {"SLURM_PROCID": "3"}, IN_STEP),  # a step that was started from that shell
        ({}, PTY | {"SLURM_TASK_PID": str(os.getpid())}, IN_STEP._replace(rank=0)),
        ({}, STEP | {"SLURM_STEP_ID": "4294967290"}, None),  # the shell of salloc
        ({"coordinator": "[::1]:9"}, STEP, IN_STEP._replace(coordinator="[::1]:9")),
        ({}, STEP | {"PMI_SIZE": "4", "PMI_RANK": "3"}, IN_STEP),  # srun --mpi=pmi2
        ({}, {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"}, None),
        ({}, STEP | {"PMI_SIZE": "1", "PMI_RANK": "0"}, None),
        ({"processes": 1}, OPEN_MPI, None),
        ({"coordinator": "n:9"}, OPEN_MPI, Membership("n:9", 8, 5, 1, False, "mpirun")),
        ({"coordinator": "n:9"}, STEP | OPEN_MPI, Membership("n:9", 8, 5, 1, False, "mpirun")),  # mpirun in a job
        (
            {"coordinator": "n:9"},
            MPICH | {"CUDA_VISIBLE_DEVICES": "5"},
            Membership("127.0.0.1:9", 8, 5, None, True, "mpirun"),
        ),
    ],
)
def test_the_membership_from_flags_and_launchers(flags, environment, membership):
    assert join.find_membership(flags, environment) == membership


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_a_shell_of_srun_is_alone_but_a_script_started_from_it_is_not():
    with contextlib.ExitStack() as stack:
        _, terminal = (stack.enter_context(os.fdopen(x)) for x in os.openpty())
        for stdin, membership in ((terminal, None), (subprocess.DEVNULL, IN_STEP._replace(rank=0))):
            task = stack.enter_context(subprocess.Popen(["sleep", "60"], stdin=stdin))
            stack.callback(task.kill)
            assert join.find_membership({}, PTY | {"SLURM_TASK_PID": str(task.pid)}) == membership


@pytest.mark.slow
def test_a_task_whose_peers_never_come_says_what_to_do(tmp_path):
    step = ON_ONE_NODE | {"SLURM_PROCID": "0", "NEUROEVO_PEER_SECONDS": "2"}
    with python(
        "-m", "neuroevo", "run", TINY, "--out", tmp_path / "run", "--coordinator", free_address(), **step
    ) as child:
        status, output = ended(child)
    assert status == 1 and "add --processes 1" in output and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "change", [{"coordinator": "localhost"}, {"coordinator": "localhost:0"}, {"rank": 2}, {"processes": 0}]
)
def test_a_wrong_flag(change):
    with pytest.raises(ne.UsageError, match=f"--{next(iter(change))} must be"):
        join.find_membership({"coordinator": "localhost:9", "processes": 2, "rank": 0} | change, {})


@pytest.mark.parametrize("environment", [OPEN_MPI, MPICH, {"PMI_SIZE": "8", "PMI_RANK": "0"}])
def test_mpirun_without_a_coordinator_makes_no_run(environment, tmp_path, capsys):
    with mock.patch.dict("os.environ", environment):
        assert neuroevo("run", TINY, "--out", tmp_path / "run") == 2
    assert "mpirun started 8 processes" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


class Joined(Exception):
    """All checks of the coordinator have passed."""


@pytest.fixture
def hosts_file(monkeypatch):
    """Names resolve as on a Debian host called node0, and nothing is looked up, bound or connected."""
    known = {"node0": "127.0.1.1", "localhost": "127.0.0.1", "node1": "192.0.2.1"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: [(0, 0, 0, "", (known.get(host, host), 0))])
    for name in ("_require_free", "_patience"):
        monkeypatch.setattr(join, name, mock.Mock(side_effect=Joined))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("host", "one_host", "refused"),
    [
        ("node0", None, True),
        ("node0", False, True),
        ("node0", True, False),
        ("node1", False, False),
        *((host, None, False) for host in ("localhost", "127.0.0.1", "[::1]")),
        *((host, False, True) for host in ("localhost", "127.0.0.1", "[::1]", "[::ffff:127.0.0.1]")),
    ],
)
def test_a_coordinator_on_loopback_serves_one_host_only(hosts_file, host, one_host, refused, rank):
    with pytest.raises(ne.UsageError, match="loopback") if refused else pytest.raises(Joined):
        join.join(Membership(f"{host}:9", 2, rank, one_host=one_host))


def test_a_coordinator_on_every_network_is_refused():
    with pytest.raises(ne.UsageError, match="every network"):
        join.find_membership({"coordinator": "0.0.0.0:9", "processes": 2, "rank": 0}, {})


def test_a_port_in_use():
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as server,
        pytest.raises(ne.UsageError, match="listen"),
    ):
        join.join(Membership(f"127.0.0.1:{server.getsockname()[1]}", 2, 0))


def test_the_relay_passes_on_all_but_the_story_of_a_lost_peer():
    kept = b"E0101 12:00 cuda.cc:1] a driver's complaint\n"
    lines = b"E0101 12:00 coordination_service.cc:1] late\nmore\n" + kept + 2 * (relay.FATAL + b"\ntrace\n")
    shown = subprocess.run([sys.executable, "-I", "-S", relay.__file__], input=lines, capture_output=True).stderr
    assert shown == kept + relay.MESSAGE.encode() + b"\n"


def listening(pid):
    """The address of each TCP socket that a process listens on."""
    own, found = {os.path.basename(os.path.realpath(path)) for path in Path(f"/proc/{pid}/fd").iterdir()}, []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for _, place, _, state, *_, inode in (line.split()[:10] for line in table.read_text().splitlines()):
            if state == "0A" and f"socket:[{inode}]" in own:
                address = ipaddress.ip_address(np.frombuffer(bytes.fromhex(place[:-5]), ">u4").astype("=u4").tobytes())
                found.append(str(getattr(address, "ipv4_mapped", None) or address))
    return found


@pytest.mark.slow
def test_two_processes_match_one_survive_a_loss_and_resume_as_one(tmp_path):
    run, flags = tmp_path / "run", ["--generations", 10**6, "--checkpoint-seconds", 0]
    with pair("run", TINY, "--out", run, *flags, "--strategy.horizon", 12) as (first, second):
        wait_for(run, 4, first)
        if sys.platform == "linux":  # the coordinator, and each process's CPU devices
            assert [listening(child.pid) for child in (first, second)] == [2 * ["127.0.0.1"], ["127.0.0.1"]]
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
