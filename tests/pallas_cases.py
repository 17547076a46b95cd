"""Layers whose arithmetic is exact in float32, so that a kernel must match the reference spike for spike."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from neuroevo import kernels
from neuroevo.kernels import cell
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Readout, Spec, State
from neuroevo.kernels.neurons import MODELS


@dataclass(frozen=True)
class Case:
    neuron: object = "lif"
    recurrence: str = "full"
    neurons: int = 20
    inputs: int = 5  # 0: drive alone
    outputs: int = 3  # 0: no readout
    candidates: int = 2
    rows: int = 3
    steps: int = 5
    ticks: int = 2
    held: bool = True
    spikes_in: bool = False
    drive: bool = False
    rank: int = 0
    dtype: str = "float32"
    ragged: bool = True
    record: bool = True

    def build(self):
        """The spec, a layer for each candidate (with low rank, all share the bases), and operands for each row."""
        rng, n, p = np.random.default_rng(0), self.neurons, self.candidates

        def draw(*shape, scale=8):
            return (rng.integers(-4, 5, shape) / scale).astype(np.float32)

        def matrix(pre, post):
            if not self.rank:
                return draw(p, pre, post).astype(jnp.dtype(self.dtype))
            base = draw(pre, post).astype(jnp.dtype(self.dtype))
            return LowRank(base, draw(p, pre, self.rank), draw(p, self.rank, post))

        neuron = MODELS["zero"][self.neuron] if isinstance(self.neuron, str) else self.neuron
        traced = cell.trace(neuron, 1.0)
        count = len(traced.jaxpr.jaxpr.invars) - len(traced.rest) - 1
        recurrent = {"full": lambda: matrix(n, n), "self": lambda: draw(p, n), "none": lambda: None}[self.recurrence]()
        readout = None
        if self.outputs:
            readout = Readout(matrix(n, self.outputs), draw(p, self.outputs), np.full((p, self.outputs), 0.5, "f"))
        coefficients = tuple(rng.choice(np.float32([0.5, 1.0]), (p, n)) for _ in range(count))
        layer = Layer(matrix(self.inputs, n) if self.inputs else None, recurrent, draw(p, n), coefficients, readout)

        lead = (self.rows, self.steps, 1 if self.held else self.ticks)
        x = None
        if self.inputs:
            x = rng.random((*lead, self.inputs)) < 0.3 if self.spikes_in else draw(*lead, self.inputs, scale=4)
        length = rng.permutation(np.resize([self.steps + 2, 2, -1, self.steps - 1], self.rows)).astype(np.int32)
        drive = draw(*lead, n, scale=4) if self.drive or not self.inputs else None
        state = State(
            tuple(draw(self.rows, n) for _ in traced.rest),
            None if recurrent is None else draw(self.rows, n),
            np.ones((self.rows, n), np.float32),
            draw(self.rows, self.outputs) if self.outputs else None,
        )
        inputs = Inputs(x, drive, length if self.ragged else np.int32(self.steps - 1))
        return Spec(traced, self.ticks, self.record, self.record), layer, state, inputs

    def function(self, backend):
        """The op over candidates and rows, and its arguments."""
        spec, layer, state, inputs = self.build()

        def mapped(node):
            return LowRank(None, 0, 0) if isinstance(node, LowRank) else 0

        axes = jax.tree.map(mapped, layer, is_leaf=lambda node: isinstance(node, LowRank))
        rows = jax.vmap(lambda *a: kernels.run(backend, spec, *a), (None, 0, Inputs(0, 0, 0 if self.ragged else None)))
        return jax.jit(jax.vmap(rows, (axes, None, None))), (layer, state, inputs)

    def run(self, backend):
        function, arguments = self.function(backend)
        return function(*arguments)


def assert_same(found, expected, tolerance=0.0):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance, False, jax.tree_util.keystr(path), strict=True)


def assert_parity(case, *options):
    expected = case.run("xla")
    assert 0 < np.mean(expected[0].counts - 1) < 0.8 * case.steps * case.ticks, "the case neither rests nor saturates"
    for text in options:
        # A graded output gains digits on every pass through the weights, so it alone is rounded.
        assert_same(case.run(f"pallas:{text}"), expected, 2e-6 if case.neuron == "relu" else 0.0)
