"""Compiles the whole generation step, in full, for the accelerator that TARGET names. .ci/accelerators runs this."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import targets
from pallas_cases import Case

import neuroevo as ne
from neuroevo.kernels.pallas import launch

TARGET = os.environ["TARGET"]
STEPS, CHANNELS = 2000, 70
PAIRWISE = [  # neuron, size, recurrence, batch, task, strategy, precision
    ("lif", 3, "self", 1, "control", "low_rank_es", "bfloat16"),
    ("lif", 100, "none", 1, "spikes", "low_rank_es", "bfloat16"),
    ("lif", 256, "full", 1, "control", "open_es", "float32"),
    ("lif", 1024, "full", 64, "spikes", "open_es", "float32"),
    ("alif", 3, "none", 64, "spikes", "low_rank_es", "float32"),
    ("alif", 100, "full", 1, "control", "open_es", "bfloat16"),
    ("alif", 256, "self", 64, "control", "open_es", "bfloat16"),
    ("alif", 1024, "full", 1, "control", "low_rank_es", "bfloat16"),
    ("cuba", 3, "full", 64, "control", "low_rank_es", "bfloat16"),
    ("cuba", 100, "self", 1, "spikes", "open_es", "bfloat16"),
    ("cuba", 256, "none", 1, "spikes", "open_es", "float32"),
    ("cuba", 1024, "none", 64, "control", "open_es", "float32"),
    ("relu", 3, "none", 64, "control", "open_es", "float32"),
    ("relu", 100, "self", 64, "spikes", "low_rank_es", "float32"),
    ("relu", 256, "full", 64, "spikes", "low_rank_es", "float32"),
    ("relu", 1024, "self", 1, "control", "open_es", "bfloat16"),
]
# To save time, the two targets of a kind share the cases out like the squares of a chessboard.
HALVES = [[case for index, case in enumerate(PAIRWISE) if (index // 4 + index) % 2 == half] for half in (0, 1)]
CASES = PAIRWISE if os.environ.get("EVERY_CASE") else HALVES[TARGET in ("v6e", "h100")]


@pytest.fixture(scope="module")
def devices():
    return targets.devices(TARGET)


def control(batch):
    def reset(key):
        position = jax.random.uniform(key, (5,))
        return position, position

    def step(key, position, action):
        position = position + 0.05 * action[0]
        return position, position, -jnp.abs(position).sum(), position[0] > 2

    return ne.control(reset, step, actions=ne.Continuous(1), steps=STEPS, episodes=batch)


def spikes(batch):
    x, y = np.random.default_rng(0).integers(20, size=(80, STEPS, CHANNELS), dtype=np.uint8) == 0, np.arange(80) % 20
    task = ne.classification(train=(x, y), validation=(x[:20], y[:20]), test=(x[:20], y[:20]), batch=batch)
    assert task.data["train"].x.shape == (80, STEPS, 9)  # packed
    return task


def count_kernels(compiled):
    calls = [line for line in compiled.as_text().splitlines() if " custom-call(" in line and launch.NAME in line]
    return sum(("triton" if TARGET in targets.GPUS else "tpu_custom_call") in line for line in calls)


def test_the_cases_cover_every_pair():
    for a, b in itertools.combinations(zip(*PAIRWISE, strict=True), 2):
        assert set(zip(a, b, strict=True)) == set(itertools.product(a, b))
    assert list(map(set, zip(*CASES, strict=True))) == list(map(set, zip(*PAIRWISE, strict=True)))


@pytest.mark.parametrize(("neuron", "size", "recurrence", "batch", "task", "strategy", "precision"), CASES)
def test_generation(devices, neuron, size, recurrence, batch, task, strategy, precision):
    network = ne.Network(hidden=(size,), neuron=neuron, recurrence=recurrence, precision=precision)
    task = {"control": control, "spikes": spikes}[task](batch)
    lowered = targets.lower_generation(task, network, ne.strategy(strategy, population=256), devices[:1])
    assert count_kernels(lowered.compile()) == 1


def test_two_layers_and_a_users_neuron_on_four_devices(devices):
    def step(params, state, current, dt):
        v = state["v"] + dt * (0.1 * jnp.exp(state["v"] - 1) - params["leak"] * jnp.tanh(state["v"])) + current
        fired = ne.spike(v - 1)
        return {"v": jnp.maximum(v, -1.0) * (1 - fired)}, fired

    network = ne.Network(hidden=(100, 40), neuron=ne.Neuron(step, state={"v": 0.0}, params={"leak": 0.1}))
    compiled = targets.lower_generation(spikes(16), network, ne.strategy("open_es", population=64), devices).compile()
    assert count_kernels(compiled) == 2
    assert len(devices) == 4 and ("all-gather" in compiled.as_text() or "all-reduce" in compiled.as_text())


def compile_op(devices, case, backend):
    function, arguments = case.function(backend)
    with targets.on(devices[:1]) as put:
        return function.lower(*put(arguments)).compile()


def test_a_recorded_sequence(devices):
    assert count_kernels(compile_op(devices, Case(neurons=300, rows=20, steps=STEPS, held=False), "pallas")) == 1


def test_the_reference_holds_no_kernel(devices):
    assert count_kernels(compile_op(devices, Case(), "xla")) == 0


def test_a_planted_overflow_fails(devices):
    """One block of every step on a TPU, and a matrix held whole on a GPU. The rule's own blocks compile."""
    case = Case(neurons=256, rows=64, steps=STEPS, inputs=0, ticks=1)
    assert count_kernels(compile_op(devices, case, "pallas")) == 1
    with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED.*([Ss]hared memory|vmem)"):
        compile_op(devices, case, f"pallas:steps={STEPS},rows=64,resident=65536")


def test_a_primitive_that_the_compiler_lacks_is_explained(devices):
    neuron = ne.Neuron(lambda p, state, current, dt: (state, jax.lax.digamma(current)), state={"v": 0.0})
    with pytest.raises(ne.UsageError, match=r"digamma.*--backend xla"):
        compile_op(devices, Case(neuron=neuron), "pallas")
