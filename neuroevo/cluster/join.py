"""Joins the command's process to its peers, from flags or from its launcher, and leaves them in bounded time."""

import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax

from neuroevo.base import devices
from neuroevo.base.errors import UsageError, check_count, wants_traceback
from neuroevo.cluster import collectives, launchers, relay
from neuroevo.cluster.launchers import Membership

JOIN_SECONDS, LEAVE_SECONDS = 300, 10
QUIET_SECONDS = 10  # of waiting for the others, before a warning says so


def find_membership(flags: Mapping[str, int | str | None], environment: Mapping[str, str]) -> Membership | None:
    """The flags `coordinator`, `processes` and `rank`, on top of what a launcher says. None for a process alone."""
    given = {name: value for name, value in flags.items() if value is not None}
    launch = launchers.detect(environment)
    if launch and launch.processes > 1:
        if given.get("processes", launch.processes) != launch.processes:  # then the launcher's hosts are not the run's
            launch = launch._replace(one_host=None)
        found: dict[str, Any] = launch._asdict() | ({"launcher": None} if "rank" in given else {})
        given = found | given
        if not given["coordinator"] and given["processes"] != 1:
            address = "127.0.0.1:5000" if launch.one_host else "HOST:PORT, a free port on the host of rank 0,"
            raise UsageError(
                f"{launch.launcher} started {launch.processes} processes, and each would make the same run. Add "
                f"--coordinator {address} to make them one run, or --processes 1 for a run in each."
            )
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
    if membership.host in ("0.0.0.0", "::"):
        raise UsageError("--coordinator would listen on every network. Give one address of rank 0's host.")
    if membership.one_host and not _is_loopback(membership.host):  # nobody else needs to reach it
        return membership._replace(coordinator=f"127.0.0.1:{port[1]}")
    return membership


def join(membership: Membership) -> None:
    """Must come before JAX's back end starts."""
    _require_reachable(membership)
    if membership.rank == 0:
        _require_free(membership.coordinator)
    patience = _patience()
    _relay_native_output()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # Only rank 0 writes the cache. If it found a program there and a peer did not, the peer's compiler would wait for
    # rank 0's share of the autotuning, which never comes.
    jax.config.update("jax_enable_compilation_cache", False)
    if _is_loopback(membership.host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # where GPUs listen. `claim_cores` sees to CPU devices
    seconds = patience if membership.launcher else JOIN_SECONDS  # a launcher starts all of them at once
    with _waiting(membership, seconds):
        jax.distributed.initialize(
            membership.coordinator,
            membership.processes,
            membership.rank,
            local_device_ids=membership.gpu,
            coordinator_bind_address=membership.coordinator,  # or it listens on every interface
            cluster_detection_method="deactivate",
            initialization_timeout=seconds + LEAVE_SECONDS,
            heartbeat_timeout_seconds=patience,
        )
    devices.claim_cores()
    # CPU devices allow each other 30 s to connect, and the processes will never again be as close in time as now.
    collectives.everyone(lambda: None)


@contextlib.contextmanager
def _waiting(membership: Membership, seconds: int) -> Iterator[None]:
    """Around the wait for the other processes: says what it is for, and ends this process after `seconds`."""
    peers = f"all {membership.processes} processes to join at {membership.coordinator}"
    advice = "Start the same command in each, with its own --rank."
    if membership.launcher:
        advice = (
            f"If {membership.launcher} started this command in one process only, add --processes 1. If the others are "
            "slow to start, raise NEUROEVO_PEER_SECONDS."
        )

    def give_up() -> None:
        print(f"error: waited {seconds} s for {peers}, in vain. {advice}", file=sys.stderr, flush=True)
        os._exit(1)

    timers = [
        threading.Timer(QUIET_SECONDS, warnings.warn, [f"waiting up to {seconds} s for {peers}. {advice}"]),
        threading.Timer(seconds, give_up),
    ]
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own would wait until all have joined
    for timer in timers:
        timer.start()
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        signal.signal(signal.SIGINT, handler)


def _patience() -> int:
    seconds = os.environ.get("NEUROEVO_PEER_SECONDS", "60")
    check_count("NEUROEVO_PEER_SECONDS", int(seconds) if seconds.isdecimal() else seconds, low=2, high=86_400)
    return int(seconds)


def _is_loopback(address: str) -> bool:
    """Whether this is a loopback address as it is written, with no name to look up."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return address.lower().rstrip(".") == "localhost"
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _loopback_address(host: str) -> str | None:
    """The address that `host` resolves to, if no other host could reach it there."""
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):  # a name may be registered only once its process has started
        return None
    return addresses[0] if all(map(_is_loopback, addresses)) else None


def _require_reachable(membership: Membership) -> None:
    """Debian maps a host's own name to 127.0.1.1. Rank 0 would listen there, and its peers would wait in vain."""
    host = membership.host
    if membership.one_host or (membership.one_host is None and _is_loopback(host)):
        return
    if address := _loopback_address(host):
        mend = "Give --coordinator the network address of rank 0's host"
        if membership.one_host is None:
            mend += ", or 127.0.0.1 if all processes run on one host"
        raise UsageError(
            f"the coordinator {host} is the loopback address {address} here, which other hosts cannot reach. {mend}."
        )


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
    if wants_traceback():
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
