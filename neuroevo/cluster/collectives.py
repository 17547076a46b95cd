"""Several processes as one run, on JAX's distributed runtime. Every process makes the same calls in the same order."""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from neuroevo.base import devices
from neuroevo.base.errors import RunError, UsageError

SLOT = 32  # bytes from each device: enough for the vote that follows each generation


def is_first() -> bool:
    devices.claim_cores()  # asking starts JAX
    return jax.process_index() == 0


def everyone(function: Callable[[], Any]) -> list[Any]:
    """Each process's result of `function`, which JSON must hold. If it fails in one, all raise, so none waits on."""
    if len(_rows()) == 1:
        return [function()]
    try:
        own = [function()]
    except Exception as error:
        _exchange({"usage": isinstance(error, UsageError), "message": str(error)[:1000] or type(error).__name__})
        raise
    answers = _exchange(own)
    for rank, answer in enumerate(answers):
        if isinstance(answer, dict):
            raise (UsageError if answer["usage"] else RunError)(f"in process {rank}: {answer['message']}")
    return [answer[0] for answer in answers]


def first(function: Callable[[], Any]) -> Any:
    """Calls `function` in the first process alone, and gives all of them its result or its failure."""
    return everyone(lambda: function() if is_first() else None)[0]


def require_same(values: dict[str, Any], mend: str) -> None:
    """Processes that disagree would hang, or mix two searches without a sign of it."""
    answers = everyone(lambda: values)
    for rank, answer in enumerate(answers):
        for name in answers[0] | answer:
            if (ours := answers[0].get(name)) != (theirs := answer.get(name)):
                raise UsageError(f"{name} is {ours} in process 0, but {theirs} in process {rank}. {mend}")


@functools.cache
def _rows() -> list[int]:
    """The index of one device of each process. Hosts may differ in how many they have."""
    index = {device.process_index: i for i, device in enumerate(devices.available())}
    return [index[rank] for rank in sorted(index)]


@functools.cache
def _gatherer() -> tuple[NamedSharding, Any]:
    mesh = devices.mesh(devices.available())
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec(devices.AXIS)), gather


def _exchange(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    own, width = len(text).to_bytes(4) + text, SLOT
    sharding, gather = _gatherer()
    while True:  # twice at most: the first round tells how much room is needed
        each = np.broadcast_to(np.frombuffer(own[:width].ljust(width), np.uint8), (sharding.num_devices, width))
        table = jax.make_array_from_callback(each.shape, sharding, each.__getitem__)
        rows = [row.tobytes() for row in np.asarray(gather(table))[_rows()]]
        longest = 4 + max(int.from_bytes(row[:4]) for row in rows)
        if longest <= width:
            return [json.loads(row[4:]) for row in rows]
        width = max(4096, longest)  # most messages then share one compiled program
