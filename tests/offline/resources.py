"""Prints the kernel's registers, spills and shared memory in the four workloads, compiled for an H100.

It needs the GPU environment of .ci/accelerators, and ptxas. Its arguments name strategies.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import targets

import neuroevo as ne
from neuroevo.bench import workloads
from neuroevo.kernels.pallas.launch import NAME


def measure(lowered):
    """Programs, threads a program, registers a thread, bytes spilled a thread, and bytes of shared memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lowered.compile({"xla_dump_to": name, "xla_dump_emitter_re": "ptx"})
        (ptx,) = (path for path in folder.glob("*.ptx") if f".entry {NAME}" in path.read_text())
        command = ["ptxas", "-v", "-arch=sm_90a", ptx, "-o", folder / "kernel.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        thunks = next(folder.glob("*thunk_sequence.txt")).read_text()
    spills, registers = re.search(rf"for {NAME}.*?(\d+) bytes spill stores.*?Used (\d+) reg", report, re.S).groups()
    launch = re.search(rf"{NAME}\S* grid: \[(\d+), (\d+), (\d+)\] threads: \[(\d+).*shared_memory: (\d+)", thunks)
    x, y, z, threads, shared = map(int, launch.groups())
    return x * y * z, threads, int(registers), int(spills), shared


def main():
    device = targets.devices("h100")[:1]
    print("| workload | strategy | programs | threads | registers | spilled bytes | shared bytes |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, shape in workloads.WORKLOADS.items():
        for strategy in sys.argv[1:] or ["open_es"]:
            search = ne.strategy(strategy, population=shape.population)
            row = measure(targets.lower_generation(workloads.task(shape), workloads.network(shape), search, device))
            print(f"| {name} | {strategy} | {' | '.join(f'{value:,}' for value in row)} |", flush=True)


if __name__ == "__main__":
    main()
