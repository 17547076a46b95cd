"""Layers whose arithmetic is exact in float32, so that a kernel must match the reference spike for spike."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from episode_cases import population
from jax.extend.core import jaxprs_in_params

import neuroevo as ne
from neuroevo import kernels
from neuroevo.kernels import cell
from neuroevo.kernels.layer import Inputs, Layer, LowRank, Quantised, Readout, Spec, State
from neuroevo.kernels.neurons import MODELS
from neuroevo.kernels.pallas import triton
from neuroevo.model.net import build

needs_triton = pytest.mark.skipif(not triton.is_installed(), reason="this JAX has no Triton")
INTERPRETERS = ["interpret=gpu", "interpret=tpu"] if triton.is_installed() else ["interpret=tpu"]
SMALL = ne.Network(hidden=(4,), ticks=1)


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

        def plain(*shape, spikes):
            if self.dtype != "int8":
                return draw(*shape).astype(jnp.dtype(self.dtype))
            if not spikes:
                return draw(*shape)
            whole = rng.integers(-127, 128, shape)
            # Alone, integer weights agree in every bit at any scale. The sum with a low-rank term must be exact.
            scale = np.full(shape[:-2], 2.0**-8) if self.rank else rng.uniform(0.003, 0.005, shape[:-2])
            return Quantised(np.int8(whole), np.float32(whole), np.asarray(scale, np.float32))

        def matrix(pre, post, spikes=self.neuron != "relu"):
            if min(pre, post) <= self.rank or not self.rank:  # as in low_rank_es
                return plain(p, pre, post, spikes=spikes)
            return LowRank(plain(pre, post, spikes=spikes), draw(p, pre, self.rank), draw(p, self.rank, post))

        neuron = MODELS["zero"][self.neuron] if isinstance(self.neuron, str) else self.neuron
        traced = cell.trace(neuron, 1.0)
        traced = traced.unfused if self.dtype == "int8" else traced
        count = len(traced.jaxpr.jaxpr.invars) - len(traced.rest) - 1
        recurrent = {"full": lambda: matrix(n, n), "self": lambda: draw(p, n), "none": lambda: None}[self.recurrence]()
        readout = None
        if self.outputs:
            readout = Readout(matrix(n, self.outputs), draw(p, self.outputs), np.full((p, self.outputs), 0.5, "f"))
        coefficients = tuple(rng.choice(np.float32([0.5, 1.0]), (p, n)) for _ in range(count))
        first = matrix(self.inputs, n, self.spikes_in) if self.inputs else None
        layer = Layer(first, recurrent, draw(p, n), coefficients, readout)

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


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def kernel_call(function, *arguments):
    """The one `pallas_call` in a function that names its interpreter."""
    (call,) = (e for e in equations(jax.make_jaxpr(function)(*arguments).jaxpr) if e.primitive.name == "pallas_call")
    return call


def every_operation():
    """A task whose step has each operation of a scalar program. Its metrics are their results, after one step."""
    floats = np.float32([-2.5, 3.5, 0.5, -0.49999997, 7.25, 2.0**23 + 1, 3e9, -1.5])
    table = np.arange(40, dtype=np.float32) ** 2

    def reset(key):
        bits = jax.random.bits(key)
        return (jnp.asarray(floats)[bits % 8], bits, key), jnp.zeros(1)

    def step(key, state, action):
        x, bits, own = state
        signed, small = bits.astype(jnp.int32), (bits % 7).astype(jnp.int32) + 1
        own, drawn = jax.random.split(own)
        results = {
            "round": jnp.round(x),
            "floor": jnp.floor(-x),
            "rem": jnp.fmod(x, 2.0),
            "sqrt": jnp.sqrt(jnp.abs(x)),
            "sine": jnp.sin(jnp.clip(x, -9, 9)),
            "signed": signed // small + signed % small + (signed >> 3) - (-signed << small),
            "unsigned": (bits // (bits >> 20 | 1)) ^ (~bits * 3),
            "to unsigned": jnp.abs(x).astype(jnp.uint32),
            "to signed": jnp.clip(x, -1e6, 1e6).astype(jnp.int32),
            "compare": (bits > jnp.uint32(2**31 + 5)) ^ ((signed <= small) & (x != 0.5)),
            "table": jnp.asarray(table)[bits % 40],
            "bool table": jnp.asarray(table % 3 == 0)[bits % 40],
            "own key": jax.random.uniform(drawn),
            "noise": jax.random.uniform(key),
        }
        return (x, bits, own), action, x, False, results

    return ne.control(reset, step, actions=ne.Continuous(1), steps=1)


def assert_every_operation(backend):
    task, keys = every_operation(), jax.random.split(jax.random.key(0), 64)
    params = jax.tree.map(lambda x: x[0], population(task, SMALL))
    assert task.why_stepwise(SMALL, backend) is None

    def results(backend):
        def score(key):
            return task.score(build(SMALL, params, np.zeros(1), np.ones(1), backend=backend), key)[1]

        return jax.jit(jax.vmap(score))(keys)

    got, expected = results(backend), results("xla")
    np.testing.assert_allclose(got.pop("sine"), expected.pop("sine"), atol=1e-6)
    assert_same(got, expected)


def walk(steps, episodes=3):
    """A noisy walk on whole numbers, seen as spikes. It ends at a wall."""

    def see(place):
        return (place >> jnp.arange(4)) % 2 == 1

    def step(key, place, action):
        place += action - jax.random.randint(key, (), 0, 3)
        return place, see(place), place / 4, jnp.abs(place) > 5

    return ne.control(lambda key: (jnp.int32(1), see(1)), step, actions=ne.Discrete(3), steps=steps, episodes=episodes)


def fitness(task, network, params, backend):
    """Of all candidates, as a function. As under low_rank_es, they have the base of each low-rank matrix in common."""

    def one(own):
        own = {name: x._replace(base=params[name].base[0]) if isinstance(x, LowRank) else x for name, x in own.items()}
        net = build(network, own, np.full(task.inputs, 0.125), np.full(task.inputs, 2.0), backend=backend)
        return task.fitness(net, jax.random.key(7))

    return jax.jit(jax.vmap(one))
