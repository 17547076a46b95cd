"""Any network's part of a step in the episode kernel: the layer op's own code, on the weights where they lie."""

from collections.abc import Callable, Sequence

import numpy as np

from neuroevo.kernels import layer
from neuroevo.kernels.episode import Spec
from neuroevo.kernels.events import lanes, loop
from neuroevo.kernels.events.code import F32, I8, I64, Buffer, Code, Value
from neuroevo.kernels.events.lanes import Batch, Layout, Tree, carve, each_bit, integers, repeat

Collect = Callable[[Value, Buffer], None]  # takes a lane and its readout


def _layout(spec: Spec) -> Layout:
    """Of one lane."""
    layout: dict = {"episode": (2,), "x": (1, *spec.x.shape)}
    for i, (inputs, size) in enumerate(zip((spec.x.shape[-1], *spec.sizes), spec.sizes, strict=False)):
        layout[i, "scratch"] = (loop.scratch_words(size, inputs),)
        if i + 1 < len(spec.sizes):
            layout[i, "spikes"] = (1, spec.ticks, size)
    return layout


class Wide:
    def __init__(
        self, code: Code, spec: Spec, batch: Batch, layers: Tree, states: Tree, memory: Buffer, count: int
    ) -> None:
        self.code, self.spec, self.batch, self.layers, self.states, self.memory = (
            code,
            spec,
            batch,
            layers,
            states,
            memory,
        )

    @staticmethod
    def words(spec: Spec, layers: Sequence[layer.Layer]) -> int:
        """The memory that each lane needs."""
        return lanes.words(_layout(spec))

    def enter(self, lane: Value, episode: Value, others: Value) -> None:
        """The lane takes up an episode. `others` has a bit for each other lane that has one."""
        self.code.write(integers(self._own(lane)["episode"], I64), 0, episode)

    def leave(self, lane: Value, episode: Value) -> None:
        """The state is in the results all along."""

    def step(self, occupied: Value, x: Buffer, collect: Collect) -> None:
        """One step of each occupied lane, from x `[H * I, lanes]`."""
        code = self.code

        def each(index: int, phase: Callable[..., None], *tick: Value) -> None:
            with each_bit(code, occupied) as lane:
                phase(self._example(lane, index), 0, *tick)

        with each_bit(code, occupied) as lane, repeat(code, x.shape[0]) as i:
            row, value = self._x(lane), code.scalar(code.row(x, i), lane)
            code.write(row, i, code.fptoui(value, I8) if row.element is I8 else value)
        for index in range(len(self.layers)):
            first = self._example(I64(0), index)
            if first.held == 1 and not first.direct:
                each(index, loop.Example.project)
            with code.loop(self.spec.ticks) as tick:
                if first.held > 1 and not first.direct:
                    each(index, loop.Example.project, tick)
                each(index, loop.Example.fire, tick)
                each(index, loop.Example.deliver, tick)
        with each_bit(code, occupied) as lane:
            collect(lane, self._example(lane, len(self.layers) - 1).state.readout)

    def _own(self, lane: Value) -> dict:
        return carve(self.code, self.memory, _layout(self.spec), lane)

    def _x(self, lane: Value) -> Buffer:
        return self._own(lane)["x"]._replace(element=I8 if self.spec.x.dtype == np.bool_ else F32)

    def _example(self, lane: Value, index: int) -> loop.Example:
        own = self._own(lane)
        episode = self.code.scalar(integers(own["episode"], I64))
        weights, state = self.batch.pick((self.layers[index], self.states[index]), episode)
        x = own[index - 1, "spikes"] if index else self._x(lane)
        inputs = layer.Inputs(x, None, integers(own["episode"]))  # type: ignore[arg-type]  # no phase reads the length
        trace = layer.Trace(None, own.get((index, "spikes")), None)
        spec = layer.Spec(self.spec.cells[index], self.spec.ticks)
        return loop.Example(self.code, spec, (state, weights, inputs), (state, trace), integers(own[index, "scratch"]))
