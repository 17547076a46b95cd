"""Any network's part of a step in the episode kernel: the layer op's own code, on the weights where they lie."""

from collections.abc import Hashable

import numpy as np

from neuroevo.kernels import layer
from neuroevo.kernels.episode import Spec
from neuroevo.kernels.events import loop
from neuroevo.kernels.events.code import F32, I8, I32, Buffer, Code, Value
from neuroevo.kernels.events.lanes import Collect, Lanes, each_bit, repeat
from neuroevo.kernels.events.memory import Layout, Tree, carve, typed, words


def _layout(spec: Spec) -> Layout:
    """Of the one lane at work. Between steps, all of an episode's state is in the results."""
    shapes: dict[Hashable, tuple[int, ...]] = {"x": (1, *spec.x.shape)}
    for i, (inputs, size) in enumerate(zip((spec.x.shape[-1], *spec.sizes), spec.sizes, strict=False)):
        shapes[i, "scratch"] = (loop.scratch_words(size, inputs),)
        if i + 1 < len(spec.sizes):
            shapes[i, "spikes"] = (1, spec.ticks, size)
    return shapes


class Wide:
    """A `lanes.Network`."""

    def __init__(self, code: Code, spec: Spec, lanes: Lanes) -> None:
        self.code, self.spec, self.lanes = code, spec, lanes

    @staticmethod
    def words(spec: Spec, layers: Tree, count: int) -> int:
        return words(_layout(spec))

    def enter(self, lane: Value, episode: Value, others: Value) -> None:
        pass

    def leave(self, lane: Value, episode: Value) -> None:
        pass

    def step(self, occupied: Value, x: Buffer, collect: Collect) -> None:
        code, spec, lanes = self.code, self.spec, self.lanes
        memory = carve(code, lanes.memory, _layout(spec))
        with each_bit(code, occupied) as lane:
            given = typed(memory["x"], I8 if spec.x.dtype == np.bool_ else F32)
            with repeat(code, x.shape[0]) as i:
                value = code.scalar(code.row(x, i), lane)
                code.write(given, i, code.fptoui(value, I8) if given.element is I8 else value)
            layers, states = lanes.batch.pick((lanes.layers, lanes.states), code.scalar(lanes.episodes, lane))
            for i, (cell, weights, state) in enumerate(zip(spec.cells, layers, states, strict=True)):
                scratch, spikes = typed(memory[i, "scratch"], I32), memory.get((i, "spikes"))
                inputs: Tree = given, None, scratch  # the last stands in for the length, which no phase uses
                trace: Tree = None, spikes, None
                operands, results = (state, weights, layer.Inputs(*inputs)), (state, layer.Trace(*trace))
                self._ticks(loop.Example(code, layer.Spec(cell, spec.ticks), operands, results, scratch))
                given = spikes or given
            collect(lane, states[-1].readout)

    def _ticks(self, example: loop.Example) -> None:
        if example.held == 1 and not example.direct:
            example.project(0)
        with self.code.loop(self.spec.ticks) as tick:
            if example.held > 1 and not example.direct:
                example.project(0, tick)
            example.fire(0, tick)
            example.deliver(0, tick)
