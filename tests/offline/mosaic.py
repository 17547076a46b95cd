"""Compiles Mosaic GPU kernels for a card that is not here, and runs the compiled PTX on the CPU.

    with mosaic.emulated() as kernels:
        found = jax.jit(function)(*arguments)  # or a whole run

    (kernel,) = mosaic.compile(function, *arguments)
    print(kernel)  # registers, spills, and each loop's instructions and barriers

TARGET names the card, one of `targets.GPUS`. This needs JAX 0.11 or later with its CUDA plug-in, ptxas and nvdisasm.
All that the checks need of JAX's private modules is in this file.
"""

import contextlib
import dataclasses
import functools
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import ptx
import sass
import targets
from jax._src.pallas import mpmd
from jax.experimental.mosaic.gpu import core, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir

TARGET = os.environ.get("TARGET", "h100")
Fault = ptx.Fault

# A program that comes from the cache would leave no PTX to read.
jax.config.update("jax_enable_compilation_cache", False)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    launch: ptx.Launch
    operands: tuple[int, ...]  # For each parameter of the PTX, its position among the inputs and then the outputs.

    @functools.cached_property
    def assembly(self):
        return sass.assemble(self.ptx)

    def __str__(self):
        registers, spilled_bytes, loops, _ = self.assembly
        grid, block, shared_bytes = self.launch
        sizes = f"grid {grid}, block {block}, {shared_bytes} bytes shared"
        head = f"{self.name}: {registers} registers, {spilled_bytes} bytes spilled, {sizes}"
        return "\n  ".join([head, *map(str, loops)])


def compile(function, *arguments):
    """Compiles the whole function for the card, from arrays or their shapes. Gives its kernels."""
    with card(), targets.on(targets.devices(TARGET)[:1]) as put:
        return kernels_of(jax.jit(function).lower(*put(arguments)))


@contextlib.contextmanager
def card():
    """Lower inside this. Without a GPU, Mosaic's Python half assumes an H100, whatever XLA is told."""
    with contextlib.ExitStack() as stack:
        for module in (core, utils):
            if hasattr(module, "_infer_arch"):
                stack.enter_context(mock.patch.object(module, "_infer_arch", lambda: targets.GPUS[TARGET].capability))
        yield


def kernels_of(lowered):
    """Compiles a program that was lowered for the card. Gives its kernels, each once."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_HOST_LLVM": "1"}
        with mock.patch.dict(os.environ, settings):
            lowered.compile()
        return [_read_kernel(path) for path in sorted(Path(folder).glob("*.ptx"))]


def _read_kernel(path):
    """The host's code beside the PTX says how the kernel is launched. It passes the operands in order of first use."""
    name, host = re.search(
        r"^define \S+ @(\w+)_mosaic_gpu\((.*?)^\}", path.with_suffix(".ll").read_text(), re.M | re.S
    ).groups()
    positions = dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %\d+, i32 (\d+)", host))
    loaded = {value: int(positions.get(at, 0)) for value, at in re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host)}
    operands = tuple(loaded[value] for value in re.findall(r"store ptr (%\d+)", host) if value in loaded)
    launch = re.search(r"@mosaic_gpu_(launch_kernel|build_kernel_spec)\(.*", host)[0]  # renamed in JAX 0.12
    sizes = tuple(map(int, re.findall(r"i32 (\d+)", launch)))  # the grid, cluster and block, then shared bytes
    return Kernel(name, path.read_text(), ptx.Launch(sizes[:3], sizes[6:9], sizes[9]), operands)


@contextlib.contextmanager
def emulated(plant=None):
    """In this block, a Mosaic GPU kernel in a program for the CPU is compiled for the card, and its PTX is emulated.

    Yields a list that collects those kernels. `plant` is a function that changes each kernel's PTX, to show that a
    check can fail. A `Fault` is raised when the block ends, because an error cannot pass through XLA.
    """
    kernels, errors = [], []
    fallback = mpmd._mpmd_map_fallback_lowering

    def lower_on_cpu(context, *operands, **params):
        if params["interpret"] or not isinstance(params["meshes"][0], plgpu.Mesh):
            return fallback(context, *operands, **params)
        with card(), mock.patch.object(core, "_mosaic_gpu_lowering_rule", emit_callback):
            return mpmd._mpmd_map_mgpu_lowering(context, *operands, **params)

    def emit_callback(context, *operands, module, input_output_aliases, **_):
        inputs, outputs = _shapes(context.avals_in), _shapes(context.avals_out)
        call = functools.partial(core.mosaic_gpu_p.bind, module=module, out_types=tuple(outputs), inout_types=())
        with ThreadPoolExecutor(1) as thread:  # which is free of the mesh and axes of the program being lowered
            (kernel,) = thread.submit(compile, call, *inputs).result()
        kernels.append(kernel := dataclasses.replace(kernel, ptx=plant(kernel.ptx)) if plant else kernel)
        run = functools.partial(_run, kernel, outputs, dict(input_output_aliases), errors)
        callback = functools.partial(jax.pure_callback, run, outputs)
        return mlir.lower_fun(callback, multiple_results=True)(context, *operands)

    jax.clear_caches()  # A function that was compiled before would keep its earlier kernels.
    try:
        with mock.patch.object(mpmd, "_mpmd_map_fallback_lowering", lower_on_cpu):
            yield kernels
    finally:
        for array in jax.live_arrays():
            array.block_until_ready()
        if errors:
            raise errors[0]


def _shapes(values):
    return [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]


def _run(kernel, shapes, aliases, errors, *inputs):
    outputs = [np.empty(shape.shape, shape.dtype) for shape in shapes]
    for output in outputs:
        output.reshape(-1).view(np.uint8)[:] = ptx.UNWRITTEN
    arrays = [*(np.array(array, order="C") for array in inputs), *outputs]
    for source, target in aliases.items():
        outputs[target][...] = arrays[source]
        arrays[source] = outputs[target]
    writable = [position >= len(inputs) or position in aliases for position in kernel.operands]
    try:
        if not errors:
            ptx.run(kernel.ptx, kernel.launch, [arrays[position] for position in kernel.operands], writable)
    except Exception as error:
        error.add_note(f"in the kernel {kernel.name}, whose parameters are the operands {kernel.operands}")
        errors.append(error)
    return outputs


def without_barriers(text):
    """A fault to plant."""
    return re.sub(r"\bbar(rier)?\.sync[^;]*;", "", text)
