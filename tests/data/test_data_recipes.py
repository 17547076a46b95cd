"""What a recipe learns from the training set, so that later data is read alike."""

import dataclasses
import json

import numpy as np
import pytest
from test_data import X, Y, split

import neuroevo as ne
from neuroevo.data import Recipe, prepare_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(("offset", "unit", "dtype"), [(1.7e9, 1, float), (-1.7e15, 1000, int), (5, 1e-7, float)])
def test_large_close_values_stay_apart_in_every_split_and_later(offset, unit, dtype, tmp_path):
    def from_file(x):
        np.savez(tmp_path / "a.npz", x=x)
        return read_examples(tmp_path / "a.npz")

    steps = np.arange(40) % 21 - 10
    raw = np.stack([offset + unit * steps, np.full(40, 0.1 * 3), X[:, 0, 0]], 1).astype(dtype)
    splits, _ = split((raw, Y), test=(raw[3:4], Y[3:4]))
    recipe = splits["train"].recipe
    assert recipe.origin == pytest.approx((offset, 0, 0))
    assert splits["test"].x[0, 0, 0] == pytest.approx(-7 * unit, rel=1e-5)
    for later in (raw[:5], list(raw[:5, None]), from_file(raw[:5])):
        np.testing.assert_allclose(prepare_inputs(later, recipe, 3).x[:, 0, 0], unit * steps[:5], rtol=1e-5)
    for rounded in (raw.astype(np.float32), from_file(raw[:1])):
        with pytest.raises(ne.UsageError, match="cannot tell"):
            prepare_inputs(rounded, recipe, 3)
    targets = split((X, raw[:, 0]), 0, (X, raw[:, 0]), classes=False)[0]["train"].y
    assert sorted(targets.ravel().tolist()) == sorted(raw[:, 0].tolist())


def test_a_recipe_survives_json(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c,label\n1700000001,x,1,u\n1700000002,y,2,v\n")
    examples = read_examples(tmp_path / "a.csv", ignore="c")
    recipe = split(examples, 0, examples)[0]["train"].recipe
    again = Recipe.from_json(json.loads(json.dumps(dataclasses.asdict(recipe))))
    assert (again, hash(again)) == (recipe, hash(recipe))
