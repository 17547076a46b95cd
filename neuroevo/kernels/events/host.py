"""A call from compiled code to Python, for a loop that makes one in every pass.

It costs a few microseconds. JAX's own callbacks cost several times that, and slow down the launch of their program.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from llvmlite import ir

from neuroevo.kernels.events import ffi
from neuroevo.kernels.events.code import F32, I64, POINTER, Buffer, Code
from neuroevo.kernels.events.memory import copy, leaves


class _Addresses(NamedTuple):
    function: int
    sent: int
    answers: tuple[int, ...]


class Call:
    """Fills `sent`, calls `function()`, and gives what `answer` then holds.

    `sent` is a float32 vector, and `answer` a pytree of contiguous float32 arrays. `function` must not raise. This
    object must live as long as any program that it was traced into.
    """

    def __init__(self, function: Callable[[], None], sent: np.ndarray, answer: Any) -> None:
        self._function, self._sent, self._answer = ctypes.CFUNCTYPE(None)(function), sent, answer

    def __call__(self, sent: Array, after: Array) -> Any:
        """XLA takes the call for a pure function. So in a loop `after`, which is not read, must be of its carry."""
        function = ctypes.cast(self._function, ctypes.c_void_p).value or 0
        answers = tuple(leaf.ctypes.data for leaf in jax.tree.leaves(self._answer))
        addresses = _Addresses(function, self._sent.ctypes.data, answers)
        return ffi.call(_emit, addresses, (sent, after), self._answer, scratch=1, grouped=False)


def _emit(code: Code, addresses: _Addresses, whole: ffi.Whole) -> None:
    def at(address: int, like: Buffer) -> Buffer:
        return Buffer(code.inttoptr(I64(address), POINTER), F32, like.shape)

    sent = whole.operands[0]
    copy(code, sent, at(addresses.sent, sent), math.prod(sent.shape))
    code.call(code.inttoptr(I64(addresses.function), ir.FunctionType(ir.VoidType(), []).as_pointer()), [])
    for address, answer in zip(addresses.answers, leaves(whole.results), strict=True):
        copy(code, at(address, answer), answer, math.prod(answer.shape))
