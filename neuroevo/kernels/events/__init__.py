"""The CPU back end: native code, generated with LLVM, that reads only the weight rows of neurons that fired.

code, programs     tools for writing code: loops, vectors, memory, and a scalar program as vector instructions
ffi                compiles a kernel, and calls it from XLA
helping            lets a free core take work from the others' calls
taking             and, before that, the next chunk of a population
packing            whole-number weights, four to a word
sparse             lists of events, and their products with weights
projection         the same for input spikes, outside the time loop
layers, backward   the layer op, and its gradient
plasticity         how plastic synapses change after a step
episodes           the episode op
narrow, slots      a step of a small network, and its weights. `episodes` uses them, and `sequences` for the layer op
"""

from neuroevo.kernels.events.layers import check, prepare, run
from neuroevo.kernels.events.packing import pack
from neuroevo.kernels.events.projection import project
from neuroevo.kernels.events.taking import map_chunks

__all__ = ["check", "map_chunks", "pack", "prepare", "project", "run"]

PLATFORMS = ("cpu",)
INTERPRETS = False
NEEDS_TRIAL = False
