"""One op, a layer's whole time loop, on three back ends. `layer.py` is its contract."""

import functools
import importlib
from typing import Protocol, TypeVar, cast

import jax
from jax import Array

from neuroevo.base.devices import MapChunks
from neuroevo.base.errors import UsageError, check_choice
from neuroevo.kernels import xla
from neuroevo.kernels.cell import Cell
from neuroevo.kernels.layer import Inputs, Layer, Spec, State, Trace, Unsupported, Weights, check_shapes

BACKENDS = ("xla", "pallas", "events")
FAST = ("events", "pallas")  # in the order in which `auto` asks them

Tree = TypeVar("Tree")


class Backend(Protocol):
    """What the module of each back end offers."""

    PLATFORMS: tuple[str, ...]  # where it runs as compiled code
    INTERPRETS: bool  # whether it runs elsewhere too, slowly
    NEEDS_TRIAL: bool  # whether only a trial against `xla` can tell that it is right and faster on a device

    def check(self, cell: Cell) -> None:
        """Raises Unsupported if this neuron cannot run, or nothing can in this installation."""

    def prepare(self, inputs: Inputs) -> Inputs:
        """Any work on the inputs alone. It is apart from `run` so that candidates can share it."""

    def run(self, spec: Spec, layer: Layer, state: State, inputs: Inputs, options: str = "") -> tuple[State, Trace]:
        """The op of `layer.py`. `options` is what follows the colon in a name such as "pallas:rows=16"."""

    def project(self, x: Array, weights: Weights) -> Array:
        """`x @ weights`, for x `[T, H, I]`."""


def load(backend: str) -> Backend:
    """A back end's module. It is imported on use, so that one kernel's dependencies cannot break another."""
    name = "pallas" if backend.startswith("pallas:") else backend
    check_choice("back end", name, BACKENDS)
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    except (ImportError, OSError) as error:
        raise Unsupported(str(error)) from error


def refusal(backend: str, reason: Unsupported) -> UsageError:
    return UsageError(f"the {backend} back end cannot run this: {reason}. Use --backend xla.")


def pack(backend: str, tree: Tree) -> Tree:
    """A tree of weights, with the form that this back end reads. A net does this once, and not in each step."""
    try:
        return load(backend).pack(tree) if backend == "events" else tree  # type: ignore[attr-defined]
    except Unsupported as reason:
        raise refusal(backend, reason) from reason


def map_chunks(backend: str) -> MapChunks | None:
    """The back end's own way to share the chunks of a population among cores, if it has one."""
    return getattr(load(backend), "map_chunks", None)


def run(backend: str, spec: Spec, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    """Runs a layer. `backend` is a name in BACKENDS; "pallas:OPTIONS" sets that kernel's block shapes."""
    if backend == "xla":
        return (xla.run if spec.cell.accumulator is None else xla.run_in_order)(spec, layer, state, inputs)
    try:
        check_shapes(spec, layer, state, inputs)
        if backend == "events" and spec.cell.trains:
            from neuroevo.kernels.events import backward  # on use, as in `load`

            if backward.suits(spec, layer, inputs):
                return backward.run(spec, layer, state, inputs)
        return _kernel(backend, spec, layer, state, load(backend).prepare(inputs))
    except Unsupported as reason:
        raise refusal(backend, reason) from reason


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _kernel(backend: str, spec: Spec, layer: Layer, state: State, inputs: Inputs) -> tuple[State, Trace]:
    return load(backend).run(spec, layer, state, inputs, backend.partition(":")[2])


Operands = tuple[Layer, State, Inputs]
Results = tuple[State, Trace]


@_kernel.defjvp
def _kernel_jvp(backend: str, spec: Spec, primals: Operands, tangents: Operands) -> tuple[Results, Results]:
    return jax.jvp(functools.partial(xla.run, spec), primals, tangents)


def project(backend: str, x: Array, weights: Weights) -> Array:
    """`x @ weights` for x `[T, H, I]`, outside the time loop, where candidates can share it."""
    try:
        return load(backend).project(x, weights)
    except Unsupported as reason:
        raise refusal(backend, reason) from reason
