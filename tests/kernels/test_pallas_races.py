"""The checking interpreters, on which test_pallas.py relies, do report a race that is there."""

import jax
import pytest
from jax.experimental import pallas as pl
from pallas_cases import Case, needs_triton

from neuroevo.kernels.pallas import launch

CASE = Case(recurrence="none", neurons=8, inputs=4, outputs=0, rows=2, steps=1, ticks=1, ragged=False, record=False)


@pytest.mark.parametrize(
    "options", ["interpret=tpu-checked", pytest.param("interpret=gpu-checked,resident=1,depth=4", marks=needs_triton)]
)
def test_candidates_that_write_the_same_block_are_reported(options, monkeypatch, capfd):
    real = launch._block_spec

    def always_the_first_block(*arguments):
        shape = real(*arguments).block_shape
        return pl.BlockSpec(shape, lambda *program: (0,) * len(shape))

    monkeypatch.setattr(launch, "_block_spec", always_the_first_block)
    jax.block_until_ready(CASE.run(f"pallas:{options}"))
    assert "RACE" in capfd.readouterr().out
