"""Turns a traced function of small arrays into a straight-line program on scalars, which any back end can emit.

Slices, stacks, sums, small products, branches and short loops all become wiring and arithmetic. The result is
elementwise, so it runs across the lanes of a vector. `program.py` lists the operations that are left.
"""

from neuroevo.kernels.scalar.evaluation import elementwise_program, evaluate, exactly
from neuroevo.kernels.scalar.program import Instruction, Program
from neuroevo.kernels.scalar.translation import Noise, translate
from neuroevo.kernels.scalar.words import from_word, pack, to_word, unpack

__all__ = [
    "Instruction",
    "Noise",
    "Program",
    "elementwise_program",
    "evaluate",
    "exactly",
    "from_word",
    "pack",
    "to_word",
    "translate",
    "unpack",
]
