"""The surrogate's slope, truncation, and the CPU's native backward pass."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuroevo as ne
from neuroevo import kernels
from neuroevo.kernels import cell, layer, surrogate
from neuroevo.kernels.events import programs
from neuroevo.kernels.neurons import MODELS
from neuroevo.model import precision


def jitted_lif(p, state, current, dt):
    v = 0.5 * state["v"] + current
    return {"v": v}, jax.jit(ne.spike)(v - 1)


@pytest.mark.parametrize("backend", ["xla", "events"])
def test_slope_and_truncation_give_the_hand_worked_gradient(backend):
    traced = surrogate.for_training(cell.trace(ne.Neuron(jitted_lif, state={"v": 0.0}), 1.0), truncation=3)
    weights = layer.Layer(None, None, jnp.zeros(1), (jnp.full(1, 2.0),), None)

    def spikes(drive):
        inputs = layer.Inputs(None, drive[:, None, None], jnp.int32(5))
        return kernels.run(backend, layer.Spec(traced, 1), weights, layer.rest(traced, weights), inputs)[0].counts[0]

    # The voltages are 1, 0.5, 2, 1, 0.5, so with a slope of 2 the spikes' derivatives are 1, 1/4, 1/9, 1, 1/4.
    gradient = jax.jit(jax.grad(spikes))(jnp.array([1, 0, 1.75, 0, 0, 9]))
    np.testing.assert_allclose(gradient, [1 + 1 / 8 + 1 / 36, 1 / 4 + 1 / 18, 1 / 9, 1 + 1 / 8, 1 / 4, 0], 1e-6)


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("neuron", "size", "recurrence", "held", "bits", "truncation"),
    [
        (MODELS["zero"]["alif"], 19, "full", 1, "float32", 2),
        pytest.param(MODELS["zero"]["rf"], 12, "full", 1, "float32", None, marks=SLOW),
        pytest.param(MODELS["subtract"]["cuba"], 100, "full", 2, "int4", None, marks=SLOW),
        pytest.param(MODELS["zero"]["relu"], 5, "self", 2, "bfloat16", None, marks=SLOW),
        pytest.param(MODELS["subtract"]["lif"], 1, "none", 1, "float32", 1, marks=SLOW),
    ],
)
def test_the_native_gradient_is_the_references(neuron, size, recurrence, held, bits, truncation):
    rng, steps, ticks, outputs = np.random.default_rng(0), 5, 2, 3
    plain = cell.trace(neuron, 1.0)
    traced = surrogate.for_training(plain.unfused if bits == "int4" else plain, truncation)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    values = {name: np.float32(x) * np.exp(0.1 * normal(size)) for name, x in neuron.params.items()}
    values |= {"input": normal(4, size), "bias": 0.3 * normal(size), "weight": normal(size, outputs)}
    values |= {"decay": np.float32([0, 0.5, 0.9]), "offset": normal(outputs), "x": normal(3, steps, held, 4)}
    values |= {"start": 0.3 * normal(size), "loop": 0.2 * normal(*[size] * (1 + (recurrence == "full")))}
    mix = normal(steps, outputs), normal(steps, ticks, size), normal(size)

    def total(backend, values):
        loop, onward = (precision.for_kernels(values[name], bits, spikes=True) for name in ("loop", "weight"))
        coefficients = jnp.full(size, 3.0), *plain.coefficients({name: values[name] for name in neuron.params}, size)
        readout = layer.Readout(onward, values["offset"], values["decay"])
        weights = layer.Layer(
            values["input"], None if recurrence == "none" else loop, values["bias"], coefficients, readout
        )
        state = layer.rest(traced, weights)
        state = state._replace(cell=(values["start"], *state.cell[1:]))

        def one(x, length):
            spec = layer.Spec(traced, ticks, spikes=True)
            end, trace = kernels.run(backend, spec, weights, state, layer.Inputs(x, None, length))
            along = (trace.readout * mix[0]).sum() + (trace.spikes * mix[1]).sum()
            return along + sum(mix[2][: x.size] @ x[:size] for x in jax.tree.leaves(end))

        return jax.vmap(one)(values["x"], jnp.array([5, 3, 0])).sum()

    native = jax.jit(jax.grad(lambda values: total("events", values))).lower(values)
    assert "while" not in native.as_text()
    found, expected = native.compile()(values), jax.jit(jax.grad(lambda values: total("xla", values)))(values)
    for name, gradient in expected.items():
        assert np.abs(gradient).max() > 0 or (name, recurrence) == ("loop", "none") or name == "start", name
        tolerance = 2e-2 if bits == "bfloat16" else 1e-4
        np.testing.assert_allclose(found[name], gradient, 0, tolerance * np.abs(gradient).max(), err_msg=name)


@pytest.mark.parametrize("name", MODELS["zero"])
def test_no_function_of_the_parameters_alone_is_computed_in_the_time_loop(name):
    traced = surrogate.for_training(cell.trace(MODELS["zero"][name], 1.0), None)
    for jaxpr in (traced.jaxpr, surrogate.pulled_back(traced.jaxpr)):
        assert not re.search(r"= (exp|cos|sin|log)\b", str(jaxpr))
        assert len(programs.program_of(jaxpr).instructions) < 60
