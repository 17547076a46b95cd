"""The loops over a call's batch axes."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from neuroevo.kernels.events.code import Buffer, Code, Value

GROUP = 4  # the most examples that take turns

# `with group() as (operands, results, scratch)` opens a loop over the examples of a group.
Group = Callable[[], contextlib.AbstractContextManager[tuple[Any, Any, Buffer]]]


class Traversal(NamedTuple):
    """How a call walks its batch."""

    turns: int = GROUP  # examples that take turns, so that the core need not wait for one's spikes and their rows
    skimmed: tuple[int, ...] = ()  # operands of which little is read, whatever their size


@contextlib.contextmanager
def groups(
    code: Code,
    batch: tuple[int, ...],
    traversal: Traversal,
    trees: tuple[PyTreeDef, PyTreeDef],
    buffers: Sequence[Buffer],
    scratch: Buffer,
) -> Iterator[Group]:
    """Opens the loops over all groups. `buffers` are the leaves of the operands' tree, then of the results'."""
    rank, operands = len(batch), buffers[: trees[0].num_leaves]
    read = [x for k, x in enumerate(operands) if k not in traversal.skimmed]

    def traffic(axis: int) -> int:
        return sum(math.prod(x.shape[rank:]) for x in read if x.shape[axis] > 1)

    # The axis along which most data changes goes outermost, so that the inner ones find it in the cache.
    order = sorted((axis for axis in range(rank) if batch[axis] > 1), key=traffic, reverse=True)
    size = max(n for n in range(1, traversal.turns + 1) if batch[order[-1]] % n == 0) if order else 1
    with contextlib.ExitStack() as loops:
        first = {a: loops.enter_context(code.loop(batch[a], step=size if a == order[-1] else 1)) for a in order}

        @contextlib.contextmanager
        def group() -> Iterator[tuple[Any, Any, Buffer]]:
            with code.loop(size) as member:
                position: dict[int, Value] = first | {a: code.plus(first[a], member) for a in order[-1:]}
                leaves = [code.row(x, *(position.get(a, 0) for a in range(rank))) for x in buffers]
                parts = leaves[: len(operands)], leaves[len(operands) :]
                yield *map(jax.tree.unflatten, trees, parts), code.row(scratch, member)  # type: ignore[misc]

        yield group
