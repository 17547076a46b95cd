"""A truncated or altered config or policy gives a clear error, or else is read as it was written."""

import contextlib
import io
import json
import math
import re
import tomllib
from unittest import mock

import numpy as np
import pytest
import tomli_w
from hypothesis import example, given, settings
from hypothesis import strategies as st
from run_helpers import FIXTURES, TINY, neuroevo

import neuroevo as ne
from neuroevo.base import settings as checked
from neuroevo.engine.experiment import Options
from neuroevo.formats import files
from neuroevo.model.network import NEURON_SETTINGS
from neuroevo.runs import start

STORED = FIXTURES / "format1" / "control"
CONFIG = (STORED / "config.toml").read_bytes()
POLICY = (STORED / "policy.npz").read_bytes()
PLAIN = st.one_of(
    st.booleans(),
    st.sampled_from([0, -1, 1, 2, 2**31, 2**64, 10**400, "", "none", "lif", "x.py", "x.py:y", "~nobody/x", "\0"]),
    st.floats(),
    st.text(max_size=4),
)
VALUES = PLAIN | st.lists(PLAIN, max_size=3) | st.dictionaries(st.sampled_from(["a", "name"]), PLAIN, max_size=1)
KEYS = [
    *checked.describe(Options),
    *("format", "task", "network", "strategy", "task.name", "task.gain", "strategy.name"),
    *(f"network.{name}" for name in checked.describe(ne.Network)),
    *(f"strategy.{name}" for name in ("population", "sigma", "sigma_decay", "horizon")),
]


@st.composite
def damaged(draw, content):
    at = draw(st.integers(0, len(content) - 1))
    rest = draw(st.sampled_from([b"", content[at:], content[at + 1 :], content[at + 9 :]]))
    return content[:at] + draw(st.binary(max_size=2)) + rest


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def outcome_of_config(scratch, content):
    """The experiment that would begin, or else the message of the refusal. A traceback would be raised from here."""
    (scratch / "run.toml").write_bytes(content)
    with mock.patch.object(start, "begin") as begin, contextlib.redirect_stderr(io.StringIO()) as printed:
        status = neuroevo("run", scratch / "run.toml")
    assert (status, begin.called) in ((0, True), (2, False))
    return begin.call_args.args[0] if begin.called else printed.getvalue()


def same_setting(used, stated):
    """A config has no tuples and no None, and one value may stand for a list of one."""
    used, stated = (list(x) if isinstance(x, list | tuple) else [x] for x in (used, stated))
    used = ["none" if x is None else x for x in used]
    return used == stated and all(isinstance(a, bool) == isinstance(b, bool) for a, b in zip(used, stated, strict=True))


def assert_used_as_stated(experiment, stated):
    options = {name: value for name, value in stated.items() if name not in ("format", "task", "network", "strategy")}
    for record, table in ((experiment.options, options), (experiment.network, stated.get("network", {}))):
        for name, value in table.items():
            left_open = (name, value) == ("backend", "auto") or (name in NEURON_SETTINGS and value == "none")
            assert left_open or same_setting(getattr(record, name), value), name


@settings(max_examples=60)
@example(content=CONFIG)
@example(content=CONFIG.replace(b"ticks = 4", b"ticks = 41"))
@example(content=CONFIG.replace(b"ticks = 4", b"tics = 4"))
@given(content=damaged(CONFIG))
def test_a_damaged_config_is_refused_or_used_as_it_stands(scratch, content):
    outcome = outcome_of_config(scratch, content)
    try:
        stated = tomllib.loads(content.decode())
    except ValueError:
        assert "run.toml is not valid TOML" in outcome
        return
    if isinstance(outcome, str):
        assert stated != tomllib.loads(CONFIG.decode())
    else:
        assert_used_as_stated(outcome, stated)


def whole(low, high):
    return lambda x: type(x) is int and low <= x <= high


def real(accepts):
    return lambda x: type(x) in (int, float) and abs(x) < 1e300 and accepts(x)


# From the manual's table of limits, and from what a setting means.
ALLOWED = {
    "generations": whole(1, 10**9),
    "validate_every": whole(1, 10**9),
    "validation_episodes": whole(1, 10**7),
    "test_episodes": whole(1, 10**7),
    "seed": whole(0, 2**32 - 1),
    "spike_cost": real(lambda x: x >= 0),
    "checkpoint_seconds": real(lambda x: x >= 0),
    "network.ticks": whole(1, 10_000),
    "network.dt": real(lambda x: x > 0),
    "network.gain": real(lambda x: x > 0),
    "network.readout_tau": real(lambda x: x >= 0),
    "strategy.population": lambda x: whole(2, 2**24)(x) and x % 2 == 0,
    "strategy.sigma": real(lambda x: x > 0),
    "strategy.sigma_decay": real(lambda x: x > 0),
}
NEURON_WITH = {"tau_synapse": "cuba", "tau_adapt": "alif", "adaptation": "alif", "period": "rf"}


def config_with(key, value):
    content = {"task": {"name": str(TINY)}, "network": {}, "strategy": {}}
    section, _, name = key.rpartition(".")
    if section == "network" and name in NEURON_WITH:
        content["network"]["neuron"] = NEURON_WITH[name]
    (content[section] if section else content)[name] = value
    return content


@pytest.mark.parametrize("key", ALLOWED)
def test_a_number_is_accepted_exactly_where_it_is_allowed(scratch, key):
    for value in (-1, 0, 1, 2, 0.5, -0.5, 10**400, math.nan, math.inf, True, "2", [2, 2]):
        outcome = outcome_of_config(scratch, tomli_w.dumps(config_with(key, value)).encode())
        assert isinstance(outcome, str) != ALLOWED[key](value), (value, outcome)


@pytest.mark.parametrize("key", KEYS)
@settings(max_examples=10)
@given(value=VALUES)
def test_any_value_in_a_config_is_used_or_refused_by_name(scratch, key, value):
    content = config_with(key, value)
    outcome = outcome_of_config(scratch, tomli_w.dumps(content).encode())
    if isinstance(outcome, str):
        # A value that names a file is refused with that file's path.
        name = key.removesuffix(".name").rpartition(".")[2]
        assert name in outcome.replace("back end", "backend") or re.search(r" /\w", outcome), outcome
    else:
        assert_used_as_stated(outcome, content)


@settings(max_examples=200)
@given(content=damaged(POLICY))
def test_a_damaged_policy_is_refused_or_unchanged(scratch, content):
    (scratch / "policy.npz").write_bytes(content)
    try:
        policy = ne.load_policy(scratch / "policy.npz")
    except ne.UsageError as error:
        assert "policy.npz" in str(error)
    else:
        original = ne.load_policy(STORED / "policy.npz")
        assert (policy.network, policy.decoding) == (original.network, original.decoding)
        np.testing.assert_equal(*([x.params, x.shift, x.scale] for x in (policy, original)))


def rewritten(path, change):
    meta, arrays = files.read_archive(STORED / "policy.npz", "policy")
    del meta["arrays"]
    change(meta, arrays)
    path.write_bytes(files.archive("policy", meta, arrays))
    return path


@settings(max_examples=80)
@given(value=VALUES | st.none(), data=st.data())
def test_any_value_in_a_policys_description(scratch, value, data):
    def change(meta, _):
        table = data.draw(st.sampled_from([meta, meta["network"], meta["decoding"], meta["decoding"]["actions"]]))
        table[data.draw(st.sampled_from(sorted(table)))] = value

    try:
        policy = ne.load_policy(rewritten(scratch / "policy.npz", change))
    except ne.UsageError as error:
        assert "policy.npz" in str(error)
    else:
        assert (policy.inputs, policy.network.hidden, policy.outputs) == (4, (8,), 2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda meta, arrays: arrays.pop("layer0.bias"), "lacks layer0.bias"),
        (lambda meta, arrays: arrays.update({"layer0.tau": np.ones(3)}), "must have shape"),
        (lambda meta, arrays: meta.update(format=files.FORMAT + 1), "Upgrade"),
        (lambda meta, arrays: meta.update(kind="checkpoint"), "not a policy"),
        (lambda meta, arrays: meta["network"].update(neuron=str(TINY)), "names other files"),
    ],
)
def test_a_policy_that_does_not_add_up(tmp_path, change, expected):
    with pytest.raises(ne.UsageError, match=expected):
        ne.load_policy(rewritten(tmp_path / "policy.npz", change))


def test_stored_files_hold_no_pickle_and_no_path_of_their_machine():
    paths = [path for path in FIXTURES.glob("format*/*/*") if path.is_file()]
    assert {"policy.npz", "checkpoint.npz"} <= {path.name for path in paths}
    for path in paths:
        assert str(FIXTURES.parents[1]).encode() not in path.read_bytes()
        if path.suffix == ".npz" and path.name != "mask.npz":
            with np.load(path, allow_pickle=False) as arrays:
                assert json.loads(dict(arrays)["meta"].tobytes())["format"] == int(path.parts[-3][6:])
