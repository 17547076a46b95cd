"""Prints what the kernel needs on chip, in the workloads and in swing-up, compiled for the target that TARGET names.

Run it as .ci/accelerators runs the checks. Its arguments select rows, as in `swingup,int8`, and may go on with the
back end's options, as in `swingup,float32,rows=16,warps=1`.
"""

import dataclasses
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import targets

import neuroevo as ne
from neuroevo.bench import workloads

KERNEL = r"neuroevo_(?:layer|episode)"
KINDS = {"float32": ("float32", 0), "int8": ("int8", 0), "low-rank": ("float32", 1)}  # precision and rank
ROWS = [f"{name},{kind}" for name in ("swingup", *workloads.WORKLOADS) for kind in KINDS]


def on_a_gpu(lowered, target):
    """Programs, threads a program, registers a thread, bytes spilled a thread, and bytes of shared memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lowered.compile({"xla_dump_to": name, "xla_dump_emitter_re": "ptx"})
        (ptx,) = (path for path in folder.glob("*.ptx") if re.search(rf"\.entry {KERNEL}", path.read_text()))
        architecture = {"a100": "sm_80", "h100": "sm_90a"}[target]
        command = ["ptxas", "-v", f"-arch={architecture}", ptx, "-o", folder / "kernel.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        thunks = next(folder.glob("*thunk_sequence.txt")).read_text()
    spills, registers = re.search(rf"for {KERNEL}.*?(\d+) bytes spill stores.*?Used (\d+) reg", report, re.S).groups()
    launch = re.search(rf"{KERNEL}\S* grid: \[(\d+), (\d+), (\d+)\] threads: \[(\d+).*shared_memory: (\d+)", thunks)
    x, y, z, threads, shared = map(int, launch.groups())
    return x * y * z, threads, int(registers), int(spills), shared


def on_a_tpu(lowered, target):
    """Bytes of VMEM."""
    (line,) = (line for line in lowered.compile().as_text().splitlines() if re.search(rf"%{KERNEL}\S* = ", line))
    return (int(re.search(r'"used_scoped_memory_configs":\[\{"memory_space":"1".*?"size":"(\d+)"', line)[1]),)


def lower(row, device):
    name, kind, options = [*row.split(",", 2), ""][:3]
    if name == "swingup":
        task, network, population = ne.task("swingup"), ne.Network(hidden=(32,)), 256
    else:
        shape = workloads.WORKLOADS[name]
        task, network, population = workloads.task(shape), workloads.network(shape), shape.population
    precision, rank = KINDS[kind]
    network = dataclasses.replace(network, precision=precision)
    return targets.lower_fitness(task, network, rank, device, population, f"pallas:{options}")


def main():
    target = os.environ.get("TARGET", "h100")
    device, measure = targets.devices(target)[:1], on_a_gpu if target in targets.GPUS else on_a_tpu
    print(measure.__doc__)
    for row in sys.argv[1:] or ROWS:
        cells = [*row.split(",", 2), *(f"{value:,}" for value in measure(lower(row, device), target))]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
