"""Programming for single GPU threads inside a Pallas kernel. Only this file touches Mosaic GPU, whose API is unstable.

A block has 128 threads. A *value* is an array of shape (128,), float32 or int32, with one entry for each thread, so
Mosaic has no layouts to choose. A list of values is a thread's share of a vector or a matrix.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

THREADS, WARP = 128, 32

Carry = TypeVar("Carry")
# A pair stands for its sum. Addresses that differ only in the number then share one register.
Index = Array | int | tuple[Array, int]

_EACH = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
# From JAX 0.12 on, a ref counts as written unless it says otherwise, and writing to an input is an error.
_READ_ONLY: dict[str, Any] = {field.name: False for field in dataclasses.fields(plgpu.RefType) if field.name == "write"}
_READ = plgpu.RefType(**_READ_ONLY)


def launch(body: Callable[..., None], name: str, blocks: int, operands: Any, results: Any, shared: Any) -> Any:
    """Runs `body(operands, results, shared)` in each block, with a ref in place of each array. Returns the results.

    All three are pytrees, and the last two hold only shapes. `shared` is memory for the threads of one block.
    """
    inputs, outputs = jax.tree.leaves(operands), jax.tree.leaves(results)
    structure = jax.tree.structure((operands, results, shared))
    arrays = plgpu.kernel(
        lambda *refs: body(*jax.tree.unflatten(structure, refs)),
        out_type=tuple(jax.ShapeDtypeStruct(like.shape, like.dtype) for like in outputs),
        scratch_types=[plgpu.SMEM(like.shape, like.dtype) for like in jax.tree.leaves(shared)],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
    )(*inputs)
    return jax.tree.unflatten(jax.tree.structure(results), arrays)


def full(scalar: Any, dtype: Any = np.float32) -> Array:
    """The value that is this scalar in every thread."""
    return plgpu.layout_cast(jnp.full((THREADS,), scalar, dtype), _EACH)


def block() -> Array:
    return full(lax.axis_index("block"), np.int32)


def thread() -> Array:
    return ptx("mov.u32 $0, %tid.x;", [np.int32], [[]])[0][0]


def ptx(text: str, dtypes: Sequence[Any], calls: Sequence[Sequence[Array]], *, warp: bool = False) -> list[list[Array]]:
    """Runs PTX, the GPU's assembly language, once for each list of arguments in `calls`, and gives the results of each.

    In the text, $0, $1... are the results, of these `dtypes`, and then the arguments. Set `warp` if the threads of a
    warp exchange values in it, so that no compiler moves it.
    """
    kinds = [f"=&{_register_kind(dtype)}" for dtype in dtypes] + [_register_kind(value.dtype) for value in calls[0]]
    calls = [list(arguments) for arguments in calls]

    def emit(_: Any, calls: list[list[Any]]) -> list[list[Any]]:
        types = [_mlir_type(dtype) for dtype in dtypes]
        joint = types[0] if len(types) == 1 else llvm.StructType.get_literal(types)
        results = []
        for arguments in calls:
            scalars = list(map(_scalar, arguments))
            made: Any = llvm.inline_asm(joint, scalars, text, ",".join(kinds), has_side_effects=warp)
            parts = [llvm.extractvalue(each, made, [i]) for i, each in enumerate(types)] if len(types) > 1 else [made]
            results.append(list(map(_value, parts)))
        return results

    layouts = jax.tree.map(lambda _: _EACH, calls)
    return plgpu.inline_mgpu(arg_types=(layouts,), return_type=[list(map(_like, dtypes))] * len(calls))(emit)(calls)


def load(ref: Any, *indices: Index) -> list[Array]:
    """The entries of `ref[*indices, :]`. Each thread has indices of its own."""
    size, width = ref.shape[-1], _width(ref)

    def emit(_: Any, source: Any, varying: list[Any]) -> list[Any]:
        place, chunk = _indices(indices, varying), ir.VectorType.get((width,), _mlir_type(ref.dtype))
        chunks = [vector.load(chunk, source, [*place, _index(i)], alignment=4 * width) for i in range(0, size, width)]
        return [_value(_entry(loaded, i)) for loaded in chunks for i in range(width)]

    varying = _varying(indices)
    types = _READ, [_EACH] * len(varying)
    return plgpu.inline_mgpu(arg_types=types, return_type=[_like(ref.dtype)] * size)(emit)(ref, varying)


def store(ref: Any, values: Sequence[Array], *indices: Index) -> None:
    """Sets `ref[*indices, :]`. Unlike Pallas's own store, it waits for no other thread."""
    size, width = ref.shape[-1], _width(ref)

    def emit(_: Any, target: Any, values: list[Any], varying: list[Any]) -> None:
        place, chunk = _indices(indices, varying), ir.VectorType.get((width,), _mlir_type(ref.dtype))
        for i in range(0, size, width):
            joined = vector.from_elements(chunk, list(map(_scalar, values[i : i + width])))
            vector.store(joined, target, [*place, _index(i)], alignment=4 * width)

    varying = _varying(indices)
    types = plgpu.RefType(), [_EACH] * size, [_EACH] * len(varying)
    plgpu.inline_mgpu(arg_types=types)(emit)(ref, list(values), varying)


def barrier() -> None:
    """Waits until all threads of the block are here."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def repeat(count: int, step: Callable[[Index, Carry], Carry], carry: Carry, *, unroll: int) -> Carry:
    """`lax.fori_loop`, with this many steps in each pass."""

    def several(number: Array, carry: Carry) -> Carry:
        first = full(number * unroll, np.int32)
        return functools.reduce(lambda carry, i: step((first, i), carry), range(unroll), carry)

    passes = count // unroll if count > unroll else 0
    if passes:
        carry = lax.fori_loop(np.int32(0), np.int32(passes), several, carry)
    return functools.reduce(lambda carry, i: step(i, carry), range(passes * unroll, count), carry)


def while_nonzero(condition: Callable[[Carry], Array], step: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`lax.while_loop`, while an int32 is not zero in some thread of the warp.

    Each warp leaves the loop on its own. If the loop has a barrier, the condition must be the same in the whole block.
    """
    return lax.while_loop(lambda carry: _in_any_lane(condition(carry)), step, carry)


def if_nonzero(condition: Array, action: Callable[[], None]) -> None:
    """Runs `action` in the whole warp, if an int32 is not zero in some thread of it."""
    lax.cond(_in_any_lane(condition), action, lambda: None)


def _in_any_lane(condition: Array) -> Array:
    """A scalar. The vote tells the assembler that the warp stays together, which saves code for one that splits."""

    like = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(_EACH,), return_type=like)
    def as_scalar(_: Any, value: Any) -> Any:
        return mgpu.FragmentedArray.splat(_scalar(value), (), is_signed=True)

    vote = "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }"
    return as_scalar(ptx(vote, [np.int32], [[condition]], warp=True)[0][0]) != np.int32(0)


def _width(ref: Any) -> int:
    """How many entries one instruction moves. Every row of the ref begins at a multiple of that."""
    return math.gcd(ref.shape[-1], 4)


def _register_kind(dtype: Any) -> str:
    return "f" if dtype == np.float32 else "r"


def _mlir_type(dtype: Any) -> Any:
    return ir.F32Type.get() if dtype == np.float32 else ir.IntegerType.get_signless(32)


def _like(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((THREADS,), np.dtype(dtype), layout=_EACH)


def _entry(entries: Any, position: int) -> Any:
    return vector.extract(entries, [], ir.DenseI64ArrayAttr.get([position]))


def _scalar(value: Any) -> Any:
    """This thread's entry of a value, which Mosaic keeps as a vector of length 1."""
    return _entry(value.registers.flat[0], 0)


def _value(scalar: Any) -> Any:
    registers = np.empty(1, object)
    registers[0] = vector.broadcast(ir.VectorType.get((1,), scalar.type), scalar)
    is_signed = True if isinstance(scalar.type, ir.IntegerType) else None
    return mgpu.FragmentedArray(_registers=registers, _layout=_EACH.to_mgpu(), _is_signed=is_signed)


def _index(number: int) -> Any:
    return mgpu.c(number, ir.IndexType.get())


def _varying(indices: Sequence[Index]) -> list[Array]:
    return [index[0] if isinstance(index, tuple) else index for index in indices if not isinstance(index, int)]


def _indices(indices: Sequence[Index], varying: list[Any]) -> list[Any]:
    """MLIR's indices, where `varying` has the lowered form of `_varying(indices)`."""
    lowered = (arith.index_cast(ir.IndexType.get(), _scalar(value)) for value in varying)
    return [
        _index(i) if isinstance(i, int) else arith.addi(next(lowered), _index(i[1] if isinstance(i, tuple) else 0))
        for i in indices
    ]
