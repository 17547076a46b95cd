"""The bytes that hosts exchange in a generation, and what follows from them for 8 and 64 hosts.

    python -m neuroevo.bench.scripts.traffic swingup --strategy open_es --population 1024 --hidden 64

It reads the collectives of the program as compiled for 8 devices, times a generation on one, and with --loopback
checks the count against what two real processes send (Linux).
"""

import argparse
import contextlib
import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from typing import Any

import jax

import neuroevo as ne
from neuroevo.cluster import collectives
from neuroevo.engine.evolution import Evolution
from neuroevo.engine.resolution import resolve

BANDWIDTH, LATENCY = 1.25e9, 50e-6  # assumed: 10 Gbit/s, and seconds for one hop
COLLECTIVE = re.compile(r" = (.+?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
DEVICES, GENERATIONS = 8, 10


def exchanges(text: str) -> dict[str, list[int]]:
    """The bytes in the result of each."""
    found: dict[str, list[int]] = {}
    for shapes, kind in COLLECTIVE.findall(text):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
        size = sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays)
        found.setdefault(kind, []).append(size)
    return found


def sent(found: dict[str, list[int]], hosts: int) -> tuple[float, int]:
    """The bytes that each host sends, and the hops in a row, if collectives go round a ring. A vote adds one."""
    volume, hops = 0.0, 0
    for kind, size in [("all-gather", collectives.SLOT * hosts), *((k, size) for k in found for size in found[k])]:
        if kind == "collective-permute":  # one hop, of one device's share
            volume, hops = volume + size * DEVICES / hosts, hops + 1
        else:
            steps = (hosts - 1) * (2 if kind == "all-reduce" else 1)
            volume, hops = volume + steps * size / hosts, hops + steps
    return volume, hops


def tcp_bytes() -> int:
    """What this process has sent, by Linux's count for each of its sockets (tcpi_bytes_acked)."""
    total = 0
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(number), socket.AF_INET, socket.SOCK_STREAM) as own:
            total += int.from_bytes(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)[120:], sys.byteorder)
    return total


def worker(options: argparse.Namespace) -> dict[str, Any]:
    if address := options.coordinator:
        jax.distributed.initialize(
            address, 2, options.rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    task, network = ne.task(options.task), ne.Network(hidden=options.hidden)
    strategy = ne.strategy(options.strategy, population=options.population)
    if jax.local_device_count() > 1:
        experiment = resolve({"task": task, "network": network, "strategy": strategy})
        generation = Evolution(task, experiment.network, experiment.strategy, backend=experiment.options.backend)
        return {"collectives": exchanges(generation.lower().compile().as_text()), "parameters": generation.coding.size}
    evolution = ne.evolution(task, network, strategy)
    state, keys = evolution.init(jax.random.key(0)), list(jax.random.split(jax.random.key(1), GENERATIONS))
    collectives.everyone(lambda: None)
    # Processor time, so that other work on the machine does not flatter the estimate.
    before, began = tcp_bytes() if address else 0, time.process_time()
    for key in keys:
        state = jax.block_until_ready(evolution.step(key, state)[0])
        collectives.everyone(lambda: None)
    seconds = (time.process_time() - began) / GENERATIONS
    return {"seconds": seconds, "bytes": (tcp_bytes() - before) / GENERATIONS if address else None}


def measure(devices: int, *ranks: list[str]) -> dict[str, Any]:
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, *sys.argv, "--worker"]
    children = [subprocess.Popen(command + flags, env=environment, stdout=subprocess.PIPE) for flags in ranks or [[]]]
    return [json.loads(child.communicate()[0].splitlines()[-1]) for child in children][0]  # noqa: RUF015


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("--strategy", default="open_es")
    parser.add_argument("--population", type=int, default=128)
    parser.add_argument("--hidden", type=int, nargs="+", default=[64])
    parser.add_argument("--loopback", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(worker(options)))
        return
    program, seconds = measure(DEVICES), measure(1)["seconds"]
    found = program["collectives"]
    print(f"{program['parameters']:,} parameters; a generation takes {seconds * 1e3:.0f} ms of one core")
    print(f"bytes in the collectives: {found}")
    for hosts in (8, 64):
        # Each host gets this population, so the gathered results grow with the hosts and the summed update does not.
        grown = {kind: [size * (1 if kind == "all-reduce" else hosts) for size in found[kind]] for kind in found}
        for name, traffic, work in (("in all", found, seconds / hosts), ("a host", grown, seconds)):
            volume, hops = sent(traffic, hosts)
            efficiency = work / (work + volume / BANDWIDTH + hops * LATENCY)
            print(f"{hosts} hosts, this population {name}: each sends {volume:,.0f} B; estimate {efficiency:.0%}")
    if options.loopback:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        seen = measure(1, *(["--coordinator", address, "--rank", rank] for rank in "01"))["bytes"]
        print(f"2 processes: the first should send {sent(found, 2)[0]:,.0f} B, and sent {seen:,.0f} B")


if __name__ == "__main__":
    main()
