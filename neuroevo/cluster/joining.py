"""Joins the command's process to its peers, from flags or from SLURM, and leaves them in bounded time."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import jax

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_count
from neuroevo.cluster import collectives, relay

JOIN_SECONDS, LEAVE_SECONDS = 300, 10


class Membership(NamedTuple):
    """One process's place among several."""

    coordinator: str
    processes: int
    rank: int
    gpu: int | None = None  # the one to use, where several processes see the same ones


def _slurm(environment: Mapping[str, str]) -> dict[str, int | str]:
    """Only `srun` sets the step's variables. A batch script's own process has peers in SLURM_NTASKS that never come."""
    try:
        tasks, rank = int(environment["SLURM_STEP_NUM_TASKS"]), int(environment["SLURM_PROCID"])
        nodes, job = environment["SLURM_STEP_NODELIST"], int(environment["SLURM_JOB_ID"])
        step, local = int(environment.get("SLURM_STEP_ID", 0)), int(environment.get("SLURM_LOCALID", 0))
        crowded = tasks > int(environment.get("SLURM_STEP_NUM_NODES", tasks))
    except (KeyError, ValueError):
        return {}
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # node[07-09,12],other gives node07
    # Above Linux's ephemeral ports, and different for steps that share a node.
    found: dict[str, int | str] = {"coordinator": f"{host}:{61000 + (64 * job + step) % 4500}"}
    if crowded and "," in environment.get("CUDA_VISIBLE_DEVICES", "") and "SLURM_GPUS_PER_TASK" not in environment:
        found["gpu"] = local
    return found | {"processes": tasks, "rank": rank} if tasks > 1 else {}


def find_membership(flags: Mapping[str, int | str | None], environment: Mapping[str, str]) -> Membership | None:
    """Flags on top of what SLURM says. None for a process that runs alone."""
    given = _slurm(environment) | {name: value for name, value in flags.items() if value is not None}
    if not given or given.get("processes") == 1:
        return None
    if missing := [f"--{name}" for name in ("coordinator", "processes", "rank") if name not in given]:
        raise UsageError(f"--coordinator, --processes and --rank go together. Add {' and '.join(missing)}.")
    membership = Membership(**given)  # type: ignore[arg-type]
    check_count("--processes", membership.processes, high=2**16)
    check_count("--rank", membership.rank, low=0, high=membership.processes - 1)
    port = re.fullmatch(r"(?:[\w.-]+|\[[\w:%.]+\]):([0-9]{1,5})", membership.coordinator)
    if not port or not 0 < int(port[1]) < 2**16:
        raise UsageError(
            f"--coordinator must be HOST:PORT of the process with rank 0, but is {membership.coordinator!r}."
        )
    return membership


def join(membership: Membership) -> None:
    """Must come before JAX's back end starts."""
    if membership.rank == 0:
        _require_free(membership.coordinator)
    patience = _patience()
    devices.claim_cores()
    _relay_native_output()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own would wait until all have joined
    jax.distributed.initialize(
        membership.coordinator,
        membership.processes,
        membership.rank,
        local_device_ids=membership.gpu,
        coordinator_bind_address=membership.coordinator,  # or it listens on every interface
        cluster_detection_method="deactivate",
        initialization_timeout=JOIN_SECONDS,
        heartbeat_timeout_seconds=patience,
    )
    signal.signal(signal.SIGINT, handler)
    # CPU devices allow each other 30 s to connect, and the processes will never again be as close in time as now.
    collectives.everyone(lambda: None)


def _patience() -> int:
    seconds = os.environ.get("NEUROEVO_PEER_SECONDS", "60")
    check_count("NEUROEVO_PEER_SECONDS", int(seconds) if seconds.isdecimal() else seconds, low=2, high=86_400)
    return int(seconds)


def _require_free(address: str) -> None:
    """gRPC would share a port with another run's coordinator, and crashes on an address that is not this host's."""
    host, _, port = address.rpartition(":")
    try:
        family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(place)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen on {address} ({error}). --coordinator needs an address of rank 0's host, and a free port."
        ) from None


def _relay_native_output() -> None:
    """Sends what C++ prints through `relay`, while Python keeps the real streams."""
    if os.environ.get("NEUROEVO_TRACEBACK"):
        return
    sys.stdout.flush()
    process = subprocess.Popen([sys.executable, "-I", "-S", relay.__file__], stdin=subprocess.PIPE)
    assert process.stdin
    sys.stdout, sys.stderr = (os.fdopen(os.dup(number), "w", 1, errors="backslashreplace") for number in (1, 2))
    for number in (1, 2):
        os.dup2(process.stdin.fileno(), number)
    process.stdin.close()
    process.returncode = 0  # it outlives this process, so nothing waits for it


def lost_peer(error: BaseException) -> bool:
    failed = isinstance(error, jax.errors.JaxRuntimeError | ValueError) and not isinstance(error, UsageError)
    return failed and bool(re.search(r"Gloo|NCCL|[Cc]oordination[ _]?[Ss]ervice", str(error)))


def leave(status: int, *, lost: bool = False) -> NoReturn:
    """Ends the process. JAX's own exit waits for every peer, even one that is waiting for this one's results."""

    def farewell() -> None:
        with contextlib.suppress(Exception):
            jax.distributed.shutdown()

    sys.stdout.flush()
    if lost:
        os.write(2, b"\n" + relay.FATAL + b"\n")  # JAX may be about to say so too, and the relay speaks once
    else:
        thread = threading.Thread(target=farewell, daemon=True)
        thread.start()
        thread.join(LEAVE_SECONDS)
    os._exit(status)
