"""The Mosaic GPU kernels: their compiled PTX, emulated, against the `xla` back end. See .ci/accelerators."""

import re
from unittest import mock

import episode_cases
import mosaic
import numpy as np
import pytest
from episode_cases import Walk, assert_same_episodes, population
from pallas_cases import Case, assert_every_operation, assert_parity, assert_same

import neuroevo as ne
from neuroevo.bench import parity
from neuroevo.bench.workloads import Workload
from neuroevo.engine import backend_choice

OPTIONS = "kernel=mosaic"
MOSAIC = f"pallas:{OPTIONS}"

# With coefficients of zero, as padding has, this neuron's output is NaN.
DIVIDING = ne.Neuron(lambda p, s, i, dt: ({"v": i}, ne.spike(i) * p["k"] / p["k"]), state={"v": 0}, params={"k": 1})

# The cases whose names end in every_card are those that all cards and versions of JAX run.
LAYERS = {
    "analog": Case(neuron="rf", held=False, record=False),
    "spikes-every_card": Case(neuron="alif", neurons=40, inputs=70, rows=35, spikes_in=True, held=False, steps=3),
    "int8-every_card": Case(neurons=100, inputs=170, outputs=20, rows=20, ticks=1, spikes_in=True, dtype="int8"),
    "int8-self": Case(recurrence="self", rows=70, spikes_in=True, dtype="int8", steps=3, ragged=False),
    "bfloat16": Case(neuron="cuba", neurons=130, inputs=300, spikes_in=True, dtype="bfloat16", steps=3, ticks=1),
    "drive-alone": Case(recurrence="none", inputs=0, outputs=0, candidates=1, rows=1),
    "low-rank": Case(neurons=70, inputs=70, rank=3, drive=True, steps=3, ticks=1),
    "low-rank-int8": Case(neurons=70, inputs=9, rank=1, spikes_in=True, dtype="int8", steps=3, ticks=1),
    "graded": Case(neuron="relu", neurons=70, rows=17, rank=1, steps=2, ticks=1),
    "nan-in-the-padding": Case(neuron=DIVIDING, steps=3, ticks=1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    with mosaic.emulated() as kernels:
        assert_parity(LAYERS[name], OPTIONS)
    assert len(kernels) == 1


WALKS = {
    "small": Walk(hidden=(32,), episodes=3, steps=12),
    "more-inputs-than-lanes": Walk(hidden=(9,), precision="int8", inputs=37, episodes=2, ticks=1, steps=5),
    "two-layers": Walk(hidden=(40, 9), recurrence=("self", "full"), inputs=14, outputs=9, ticks=3, rank=1, steps=8),
    "endless": Walk(hidden=(20, 9), recurrence=("full", "self"), precision="int8", spikes_in=True, steps=10**9),
    "wide-every_card": Walk(hidden=(130, 33), precision="int8", episodes=1, ticks=1, steps=8),
    "wide-low-rank": Walk(hidden=(130,), ticks=1, episodes=2, rank=2, steps=8),
}


def assert_same_walk(case):
    (returns, _, counts, _), moments = expected = case.play("xla")
    assert np.ptp(returns) > 0 and all(each.any() for each in counts)
    found = case.play(MOSAIC)
    assert_same(found[0], expected[0])
    assert_same(found[1], moments, 1e-4)  # running means are not exact


@pytest.mark.parametrize("name", WALKS)
def test_episodes_agree_in_every_bit(name):
    with mosaic.emulated() as kernels:
        assert_same_walk(WALKS[name])
    assert [kernel.name for kernel in kernels] == ["neuroevo_episode"]


NETWORKS = {  # and whether the weights are of low rank
    "resonating-bfloat16": (dict(hidden=(70,), neuron="rf", ticks=1, precision="bfloat16"), False),
    "many-ticks": (dict(hidden=(8,), ticks=9), False),
    "low-rank-int8": (dict(hidden=(130,), ticks=1, precision="int8"), True),
    "graded": (dict(hidden=(20, 70), neuron=("relu", DIVIDING), ticks=1), False),
    "rate-code": (dict(hidden=(12, 1), encoder="rate", ticks=2, precision="int8"), False),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_episodes_agree_but_for_rounding(name):
    (settings, low_rank), task = NETWORKS[name], ne.task("cartpole", steps=6, episodes=5)
    network = ne.Network(**settings)
    with mosaic.emulated():
        _, metrics = assert_same_episodes(task, network, population(task, network, low_rank=low_rank), MOSAIC)
    assert all(counts.any() for counts in metrics["activity"].counts)


def test_a_random_environment():
    task, network = episode_cases.environment(1), episode_cases.network(1)
    with mosaic.emulated():
        assert_same_episodes(task, network, population(task, network, 1, low_rank=True), MOSAIC)


def test_every_operation_of_a_program():
    with mosaic.emulated():
        assert_every_operation(MOSAIC)


@pytest.mark.parametrize("outputs", [1, 3], ids=["episodes", "layers"])
def test_mirrored_candidates_with_delays_pass_the_trial_of_auto(outputs):
    """As in a run, the kernel lies under `shard_map` and two vmaps."""
    kind, shape = parity.Kind("", network={"max_delay": 3}), Workload(4, 3, 6, 2, 5, 12, outputs)
    with mosaic.emulated() as kernels, mock.patch.object(backend_choice, "REPEATS", 1):
        found = parity.check(kind, shape, MOSAIC)
    assert len(kernels) == 1 and found.agreement == 1 and found.spikes == found.reference_spikes > 0


def test_a_planted_missing_barrier_is_found():
    with pytest.raises(mosaic.Fault, match="a race"), mosaic.emulated(plant=mosaic.without_barriers):
        Case(neurons=70, steps=2, ticks=1, record=False).run(MOSAIC)


def test_a_planted_wrong_bit_of_the_spikes_is_found():
    def read_the_wrong_bit(text):
        planted, count = re.subn(r"(and\.b32 bits, \S+) 4;", r"\1 8;", text)
        assert count
        return planted

    with mosaic.emulated(plant=read_the_wrong_bit), pytest.raises(AssertionError, match="Not equal"):
        assert_same_walk(WALKS["small"])
