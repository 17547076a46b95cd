"""Compiles the TPU's kernels or Triton's in full, for the accelerator that TARGET names. See .ci/accelerators."""

import itertools
import math
import os
import re

import jax
import jax.numpy as jnp
import launches
import numpy as np
import pytest
import targets
from pallas_cases import Case, every_operation

import neuroevo as ne
from neuroevo.kernels.pallas import mosaic
from neuroevo.kernels.pallas.launch import EPISODE_NAME, NAME
from neuroevo.model.precision import for_kernels

TARGET = os.environ["TARGET"]
BACKEND = "pallas:kernel=triton" if TARGET in targets.GPUS and not mosaic.why_not() else "pallas"
STEPS, CHANNELS = 2000, 70
PAIRWISE = [  # neuron, size, recurrence, batch, task, rank, precision
    ("alif", 100, "none", 1, "control", 0, "int8"),
    ("alif", 256, "full", 20, "spikes", 0, "int8"),
    ("cuba", 1024, "full", 20, "control", 1, "int8"),
    ("lif", 3, "full", 1, "control", 0, "float32"),
    ("lif", 256, "self", 1, "spikes", 1, "int8"),
    ("lif", 1024, "none", 20, "spikes", 0, "bfloat16"),
    ("relu", 100, "full", 1, "spikes", 1, "bfloat16"),
    ("relu", 256, "none", 20, "control", 1, "float32"),
    ("alif", 3, "self", 20, "control", 1, "bfloat16"),
    ("alif", 1024, "full", 1, "spikes", 1, "float32"),
    ("cuba", 3, "none", 1, "spikes", 1, "int8"),
    ("cuba", 100, "self", 20, "spikes", 0, "float32"),
    ("cuba", 256, "full", 1, "control", 0, "bfloat16"),
    ("lif", 100, "full", 20, "control", 1, "int8"),
    ("relu", 3, "full", 20, "spikes", 0, "int8"),
    ("relu", 1024, "self", 1, "control", 0, "int8"),
]
# To save time, the two targets of a kind take half of the cases each. Either half has every value.
HALVES = PAIRWISE[:8], PAIRWISE[8:]
CASES = PAIRWISE if os.environ.get("EVERY_CASE") else HALVES[TARGET in ("v6e", "h100")]
DOES_ALL = TARGET in ("v5e", "a100") or bool(os.environ.get("EVERY_CASE"))
once_for_each_kind = pytest.mark.skipif(not DOES_ALL, reason="the other target of this kind does it")


@pytest.fixture(scope="module")
def devices():
    return targets.devices(TARGET)


def control(batch):
    def reset(key):
        position = jax.random.key_data(key)[0] % jnp.arange(2, 7, dtype=jnp.uint32) / 4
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


def kernels_in(compiled):
    """The names of our kernels, once for each place that launches one."""
    target = "triton" if TARGET in targets.GPUS else "tpu_custom_call"
    calls = [line for line in compiled.as_text().splitlines() if " custom-call(" in line and target in line]
    return [name for line in calls for name in (NAME, EPISODE_NAME) if name in line]


def compile_fitness(devices, task, network, rank=0):
    return targets.lower_fitness(task, network, rank, devices[:1], backend=BACKEND).compile()


def test_the_cases_cover_every_pair():
    for a, b in itertools.combinations(zip(*PAIRWISE, strict=True), 2):
        assert set(zip(a, b, strict=True)) == set(itertools.product(a, b))
    assert list(map(set, zip(*CASES, strict=True))) == list(map(set, zip(*PAIRWISE, strict=True)))


def test_a_swingup_generation_launches_as_many_kernels_for_episodes_of_any_length(devices):
    """Fewer than an episode has steps, so none is under a loop over them. Some targets also compare two lengths."""
    network, search, counts = ne.Network(hidden=(32,)), ne.strategy("open_es", population=256), set()
    for steps in (1000, 100_000) if DOES_ALL else (1000,):
        lowered = targets.lower_generation(ne.task("swingup", steps=steps), network, search, devices[:1], BACKEND)
        text = lowered.compile().as_text()
        assert launches.count(text, only=EPISODE_NAME) == 1
        counts.add(launches.count(text))
    assert len(counts) == 1 and max(counts) < 250


@once_for_each_kind
def test_the_count_of_launches_sees_a_loop_over_steps(devices):
    def fixed(x):
        return jax.lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x.T) + x, x)

    def until_done(x):
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: jnp.sin(x.T) + x, x)

    with targets.on(devices[:1]) as put:
        x = put(np.zeros((512, 512), np.float32))
        assert 1000 <= launches.count(jax.jit(fixed).lower(x).compile().as_text()) < math.inf
        assert launches.count(jax.jit(until_done).lower(x).compile().as_text()) == math.inf


@pytest.mark.parametrize(("neuron", "size", "recurrence", "batch", "task", "rank", "precision"), CASES)
def test_kernel(devices, neuron, size, recurrence, batch, task, rank, precision):
    if task == "spikes":
        sizes = dict(neurons=size, inputs=CHANNELS, outputs=20, candidates=4, rows=batch, steps=STEPS, ticks=1)
        case = Case(neuron, recurrence, **sizes, spikes_in=True, rank=rank, dtype=precision, record=False)
        assert kernels_in(compile_op(devices, case, BACKEND)) == [NAME]
    else:
        network = ne.Network(hidden=(size,), neuron=neuron, recurrence=recurrence, precision=precision)
        expected = EPISODE_NAME if size < 1024 else NAME
        assert kernels_in(compile_fitness(devices, control(batch), network, rank)) == [expected]


def test_every_operation_of_a_program(devices):
    assert kernels_in(compile_fitness(devices, every_operation(), ne.Network(hidden=(4,), ticks=1))) == [EPISODE_NAME]


@once_for_each_kind
def test_episodes_with_two_integer_layers_on_spikes_that_share_their_bases(devices):
    network = ne.Network(hidden=(32, 16), ticks=2, encoder="delta", precision="int8")
    assert kernels_in(compile_fitness(devices, ne.task("cartpole"), network, rank=2)) == [EPISODE_NAME]


@once_for_each_kind
def test_two_layers_and_a_users_neuron_on_four_devices(devices):
    def step(params, state, current, dt):
        v = state["v"] + dt * (0.1 * jnp.exp(state["v"] - 1) - params["leak"] * jnp.tanh(state["v"])) + current
        fired = ne.spike(v - 1)
        return {"v": jnp.maximum(v, -1.0) * (1 - fired)}, fired

    network = ne.Network(hidden=(100, 40), neuron=ne.Neuron(step, state={"v": 0.0}, params={"leak": 0.1}))
    search = ne.strategy("open_es", population=64)
    compiled = targets.lower_generation(spikes(16), network, search, devices, BACKEND).compile()
    assert kernels_in(compiled) == [NAME, NAME]
    assert len(devices) == 4 and ("all-gather" in compiled.as_text() or "all-reduce" in compiled.as_text())


def compile_op(devices, case, backend):
    function, arguments = case.function(backend)
    with targets.on(devices[:1]) as put:
        return function.lower(*put(arguments)).compile()


@once_for_each_kind
def test_a_recorded_sequence(devices):
    assert kernels_in(compile_op(devices, Case(neurons=300, rows=20, steps=STEPS, held=False), BACKEND)) == [NAME]


@once_for_each_kind
def test_the_reference_holds_no_kernel(devices):
    assert kernels_in(compile_op(devices, Case(), "xla")) == []


@once_for_each_kind
def test_a_planted_overflow_fails(devices):
    """One block of every step on a TPU, and a matrix held whole on a GPU. The rule's own blocks compile."""
    case = Case(neurons=256, rows=64, steps=STEPS, inputs=0, ticks=1)
    assert kernels_in(compile_op(devices, case, BACKEND)) == [NAME]
    with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED.*([Ss]hared memory|vmem)"):
        compile_op(devices, case, f"pallas:steps={STEPS},rows=64,resident=65536")


def test_a_primitive_that_the_compiler_lacks_is_explained(devices):
    neuron = ne.Neuron(lambda p, state, current, dt: (state, jax.lax.digamma(current)), state={"v": 0.0})
    with pytest.raises(ne.UsageError, match=r"digamma.*backend='xla'"):
        compile_op(devices, Case(neuron=neuron), BACKEND)


@pytest.mark.skipif(TARGET not in targets.GPUS, reason="it is a fault of NVIDIA's assembler")
def test_no_byte_is_stored_straight_from_a_float(tmp_path):
    """ptxas 13.0 turns such a store into a conversion. On an H100 that made every weight of a small matrix -1."""
    with targets.on(targets.devices(TARGET)[:1]) as put:
        rounding = jax.jit(lambda weights: for_kernels(weights, "int8", spikes=True).integers)
        lowered = rounding.lower(put(jax.ShapeDtypeStruct((128, 128), np.float32)))
        lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"})
    (kernel,) = (text for path in tmp_path.glob("*.ptx") if "st.global.b8" in (text := path.read_text()))
    for register in re.findall(r"st\.global\.b8\s+\[[^]]+\], (%\w+);", kernel):
        assert not re.search(rf"\.f32\s+{register},", kernel)
