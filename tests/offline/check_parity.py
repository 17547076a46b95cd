"""Parity with the reference in the interpreters, at sizes too slow for the main suite and with the rule's blocks."""

import dataclasses

import jax
import pytest
from pallas_cases import Case, assert_parity

from neuroevo.kernels.pallas import launch, tpu, triton

CASES = {
    "one-neuron": Case(neurons=1, inputs=1, outputs=1, rows=9),
    "graded": Case(neuron="relu", rows=17, steps=2, ticks=1, rank=2, drive=True, dtype="bfloat16"),
    "self-700": Case(neuron="alif", recurrence="self", neurons=700, rows=9, steps=3, rank=1, held=False),
    "none-drive": Case(neuron="cuba", recurrence="none", neurons=600, inputs=0, outputs=0, steps=3),
    "full-300": Case(neurons=300, inputs=700, outputs=20, rows=20, steps=3, spikes_in=True, held=False),
    "full-1024": Case(neurons=1024, rows=16, steps=3, ticks=1, rank=1),
    "full-1100-one-row": Case(neurons=1100, rows=1, steps=2, ticks=2, outputs=1),
    "int8-tiles": Case(neurons=300, inputs=700, rows=9, steps=3, spikes_in=True, dtype="int8"),
    "int8-self-600": Case(recurrence="self", neurons=600, rows=9, steps=3, spikes_in=True, dtype="int8"),
    "shared-int8": Case(candidates=7, rank=2, outputs=2, steps=3, spikes_in=True, dtype="int8"),
    "shared-panels": Case(candidates=5, rows=4, neurons=300, inputs=1, rank=1, drive=True, steps=3, ticks=1),
    "input-too-large-to-fuse": Case(neurons=1000, inputs=2100, recurrence="none", steps=3, ticks=1, rank=1, drive=True),
}


@pytest.mark.parametrize("name", CASES)
def test_parity(name):
    assert_parity(CASES[name], "interpret=gpu", "interpret=tpu,steps=2")


@pytest.mark.parametrize(("name", "variant"), [("gpu", triton), ("tpu", tpu)])
def test_the_first_and_last_blocks_offered_for_timing(name, variant):
    offered = variant.candidates(130, 9, False)
    case = Case(recurrence="self", neurons=130, rows=9, steps=3, ticks=1)
    assert_parity(case, *(f"interpret={name},{text}" for text in (offered[0], offered[-1])))


def test_a_recurrent_layer_on_a_tpu_stays_in_bounds_and_has_no_race(capfd):
    assert_parity(Case(rows=10, rank=1, steps=3, held=False), "interpret=tpu-checked,rows=8,steps=2")
    assert_parity(Case(rows=130, inputs=1, steps=3, ticks=1, record=False), "interpret=tpu-checked,steps=2")
    assert "RACE" not in capfd.readouterr().out


def test_panels_on_a_gpu_stay_in_bounds_and_have_no_race(capfd):
    case = Case(neurons=8, inputs=4, outputs=2, rows=2, steps=3, ticks=1)
    assert_parity(case, "interpret=gpu-checked,neurons=4,resident=1,depth=4")
    assert "RACE" not in capfd.readouterr().out


def test_a_planted_race_is_caught(monkeypatch, capfd):
    real = launch.launch

    def time_in_parallel(*arguments, compiler_params, **settings):
        semantics = ("parallel",) * len(compiler_params.dimension_semantics)
        planted = dataclasses.replace(compiler_params, dimension_semantics=semantics)
        return real(*arguments, compiler_params=planted, **settings)

    monkeypatch.setattr(launch, "launch", time_in_parallel)
    case = Case(recurrence="none", candidates=1, steps=4, ticks=1, record=False)
    jax.block_until_ready(case.run("pallas:interpret=tpu-checked,steps=2"))
    assert "RACE" in capfd.readouterr().out
