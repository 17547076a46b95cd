"""`auto` tries the kernel that a run will use. Here a CPU's interpreter stands in for an accelerator."""

import jax
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.engine import backend_choice
from neuroevo.engine.backend_choice import ENOUGH, Parity, agreement
from neuroevo.engine.resolution import resolve
from neuroevo.kernels import events, pallas
from neuroevo.kernels.layer import LowRank, Quantised
from neuroevo.kernels.pallas import episodes
from neuroevo.model import backends

NETWORK = ne.Network(hidden=(6,), ticks=2, precision="int8")


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(events, "PLATFORMS", ())
    monkeypatch.setattr(pallas, "PLATFORMS", ("cpu",))
    monkeypatch.setattr(backend_choice, "timed", lambda respond: (respond(), 1.0))
    backends._say.cache_clear()


@pytest.mark.slow
def test_a_fault_in_the_kernel_for_low_rank_episodes_alone_is_found(monkeypatch):
    task, search, real = ne.task("swingup", steps=40), ne.strategy("low_rank_es", population=8), episodes.run
    assert backend_choice.for_run("auto", task, NETWORK, search) == "pallas"

    def without_factors(spec, layers, *rest):
        (layer,) = layers
        assert isinstance(layer.input, LowRank) and isinstance(layer.recurrent.base, Quantised)
        return real(spec, (layer._replace(input=layer.input._replace(left=0 * layer.input.left)),), *rest)

    monkeypatch.setattr(episodes, "run", without_factors)
    with pytest.warns(UserWarning, match="disagrees"):
        assert backend_choice.for_run("auto", ne.task("swingup", steps=40), NETWORK, search) == "xla"


@pytest.mark.slow
def test_a_task_on_spikes_tries_the_kernel_for_spikes(monkeypatch):
    def refuse(spec, layer, state, inputs, options):
        raise RuntimeError(f"{inputs.x.dtype} {inputs.x.shape} {type(layer.input).__name__}")

    monkeypatch.setattr(pallas, "run", refuse)
    x = np.random.default_rng(0).random((30, 7, 5)) < 0.2
    task = ne.classification(train=(x, np.arange(30) % 2), batch=4)
    with pytest.warns(UserWarning, match=r"does not compile here \(bool \(7, 1, 5\) Quantised"):
        assert backend_choice.for_run("auto", task, NETWORK, ne.strategy("open_es", population=4)) == "xla"


GOOD, SLOW, WRONG, TRITON = Parity(1, 0.5, 9, 9), Parity(1, 1.5, 9, 9), Parity(0.8, 0.5, 9, 9), "pallas:kernel=triton"


@pytest.mark.parametrize(
    ("found", "chosen", "reason"),
    [
        ({"pallas": GOOD, TRITON: GOOD}, "pallas", None),
        ({"pallas": WRONG, TRITON: GOOD}, TRITON, "disagrees"),
        ({"pallas": SLOW, TRITON: WRONG}, "xla", "takes 1.5 times as long"),
        ({}, "xla", "does not compile"),
    ],
)
def test_auto_takes_the_first_kernel_that_is_right_and_faster(monkeypatch, recwarn, found, chosen, reason):
    monkeypatch.setattr(pallas, "variants", lambda: ["pallas", TRITON])
    monkeypatch.setattr(backend_choice, "trial", lambda *_: found.__getitem__)
    assert backend_choice.for_run("auto", ne.task("cartpole"), NETWORK, ne.strategy("open_es")) == chosen
    assert [reason in str(warning.message) for warning in recwarn] == [True] * bool(reason)


def test_no_kernel_is_taken_untried(recwarn):
    assert backends.choose("auto", NETWORK) == "xla"
    assert backend_choice.for_run("auto", ne.task("cartpole"), NETWORK, ne.strategy("gradient")) == "xla"
    assert not recwarn


@pytest.mark.parametrize(("platform", "expected"), [("cpu", "int8"), ("gpu", "float32"), ("tpu", "float32")])
def test_int8_is_a_default_on_a_cpu_alone(monkeypatch, platform, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert resolve({"task": "cartpole", "network": {"hidden": 128}, "backend": "xla"}).network.precision == expected


def test_a_kernel_may_differ_by_as_much_as_the_task_amplifies_rounding():
    scores, counts, chaos, other = np.random.default_rng(0).normal(size=(4, 64))
    expected, chaotic = (scores, (counts,)), (scores + chaos, (counts,))
    assert agreement((scores + other, (counts,)), expected, expected) < ENOUGH
    assert agreement((scores + other, (counts,)), expected, chaotic) == 1
    assert agreement((scores, (counts + other,)), expected, chaotic) < ENOUGH
    assert agreement((scores * np.nan, (counts,)), expected, chaotic) == 0
