"""Errors and warnings as a caller in Python gets them."""

import pickle
import traceback

import numpy as np
import pytest

import neuroevo as ne
from neuroevo.base import advice, errors


@pytest.fixture(autouse=True)
def in_python(messages_keep_their_flags):
    with advice.command_line(False):
        yield


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Choose another --out.", "Choose another `out`."),
        ("Raise --network.gain, or any --spike-cost", "Raise `network.gain`, or any `spike_cost`"),
        ("Use --network.encoder rate or latency.", "Use ne.Network(encoder='rate') or latency."),
        ("Prune with --fan-out 63 or with --prune, or", "Prune with fan_out=63 or with `prune`, or"),
        ("the policy of --init does not fit", "the policy of `init` does not fit"),
        ("only --descriptors does. Leave --member out.", "only `descriptors` does. Leave `member` out."),
        ("with --init and --network.chip xylo.", "with `init` and ne.Network(chip='xylo')."),
        ("give --task.ignore 'a b'. If", "give ignore='a b'. If"),
        ("give --task.missing ''.", "give missing=''."),
        ("Give new ones, with --task.test FILE (test= in Python).", "Give new ones, with `test`."),
        ("with --allow-changes (allow_changes=True)", "with allow_changes=True"),
        ("To go on: neuroevo resume runs/a.b --generations 20", "To go on: ne.resume('runs/a.b', generations=20)"),
        ("with it: neuroevo resume 'my --out'", "with it: ne.resume('my --out')"),
        ("`neuroevo resume` goes on", "`ne.resume` goes on"),
        ("the column 'a --out b' of runs/x--out isn't there", None),
        ("as it is: neuroevo run gymnasium --task.env file.py:make, or", None),
    ],
)
def test_flags_become_arguments(written, shown):
    assert str(ne.UsageError(written)) == (shown or written)
    with advice.command_line():
        assert str(ne.UsageError(written)) == written


def test_a_warning_is_worded_too_and_points_at_the_caller():
    with pytest.warns(UserWarning, match="lower `strategy.population`") as caught:
        errors.warn("lower --strategy.population")
    assert caught[0].filename == __file__


def failure():
    with pytest.raises(ne.UsageError, match="two classes") as caught:
        ne.classification(train=(np.arange(40.0).reshape(20, 2), np.zeros(20, int)))
    return caught.value


def test_a_traceback_has_the_users_lines_and_none_from_deep_inside(monkeypatch):
    error = failure()
    assert [frame.name for frame in traceback.extract_tb(error.__traceback__)] == ["failure"]
    place, message = error._render_traceback_()
    assert "ne.classification(" in place and message.startswith("UsageError: ")
    monkeypatch.setenv("NEUROEVO_TRACEBACK", "1")
    assert len(failure()._render_traceback_()) > 4


def test_python_logic_on_a_traced_value_is_explained(tmp_path):
    def fitness(net, key):
        return 1.0 if net(np.ones((2, 1))).readout.sum() > 0 else 0.0

    with pytest.raises(TypeError, match=r"Use jnp\.where") as caught:
        ne.evolve(ne.Task(fitness, inputs=1, outputs=1), ne.Network(hidden=(2,)), backend="xla", out=tmp_path)
    assert [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)][1:] == ["fitness"]


def test_public_functions_can_be_sent_to_other_processes():
    assert pickle.loads(pickle.dumps(ne.evolve)) is ne.evolve
