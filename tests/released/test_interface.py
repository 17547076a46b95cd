"""Every name, argument and flag of the release is still there, and is passed in the same way."""

import inspect
import itertools
import tomllib
from unittest import mock

import pytest

import neuroevo as ne
from neuroevo.runs import start
from released import FROZEN, probes, recorded

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# What the release's docstrings list under `**options`.
RESUME_OPTIONS = ["generations", "minutes", "target", "checkpoint_seconds", "backend", "chunk"]
RUN_OPTIONS = ["seed", "spike_cost", "init", "validate_every", "validation_episodes", "test_episodes"]
OPEN_ENDED = {
    "evolve": RESUME_OPTIONS + RUN_OPTIONS,
    "resume": RESUME_OPTIONS,
    "Network": list(recorded("members")["Network"]),
}


def broken_calls(released, function, extra=("anything",)):
    """The calls that fitted the released signature, and now fail or reach another parameter.

    `extra` are the keywords to try where the released signature has `**`.
    """
    old = inspect.signature(eval(f"lambda {released[1:-1]}: None")).parameters.values()
    named = [p for p in old if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    extra = extra if any(p.kind is p.VAR_KEYWORD for p in old) else ()
    fewest = sum(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in named)
    most = sum(p.kind in POSITIONAL for p in named)
    broken = []
    for count, with_optional in itertools.product(range(fewest, most + 1), (False, True)):
        positional = [p.name for p in named[:count]]
        rest = [p for p in named[count:] if p.kind is not p.POSITIONAL_ONLY]
        keywords = [p.name for p in rest if with_optional or p.default is p.empty] + [*extra] * with_optional
        try:
            bound = inspect.signature(function).bind(*positional, **{name: name for name in keywords})
        except TypeError as error:
            broken.append(f"{positional} {keywords}: {error}")
            continue
        nameable = [p.name for p in named if p.kind is not p.POSITIONAL_ONLY]
        broken += [f"{x} reaches {name}" for name, x in bound.arguments.items() if x in nameable and x != name]
    return broken


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, new=2, *, c=3, newer=4, **rest: None, True),
        (lambda a, b=1, c=3, anything=4: None, True),
        (lambda b, a=1, *, c=3, **rest: None, False),
        (lambda a, new=2, b=1, *, c=3, **rest: None, False),
        (lambda a, *, b=1, c=3, **rest: None, False),
        (lambda a, /, b=1, *, c=3, **rest: None, False),
        (lambda a, b, *, c=3, **rest: None, False),
        (lambda a, b=1, *, c=3, new, **rest: None, False),
        (lambda a, b=1, *, c=3: None, False),
    ],
)
def test_the_comparison_of_signatures(function, fits):
    assert (broken_calls("(a, b=None, *, c=None, **rest)", function) == []) == fits


@pytest.mark.parametrize(("name", "signature"), recorded("names").items(), ids=list(recorded("names")))
def test_a_public_name_takes_the_calls_that_it_took(name, signature):
    assert name in ne.__all__
    if name == "UsageError":
        assert issubclass(ne.UsageError, ValueError)
    else:
        assert broken_calls(signature, getattr(ne, name), OPEN_ENDED.get(name, ["anything"])) == []


def test_objects_keep_their_attributes_and_methods():
    instances = probes.instances(probes.stored_runs()["control"])
    for kind, members in recorded("members").items():
        for name, signature in members.items():
            assert hasattr(instances[kind], name), f"{kind}.{name}"
            if signature:
                assert broken_calls(signature, getattr(instances[kind], name)) == [], f"{kind}.{name}"
    assert isinstance(instances["Score"], float)
    assert len(tuple(instances["Evolution"])) == 2  # init, step = ...
    assert instances["LowRank"]._fields == ("base", "left", "right")


@pytest.mark.parametrize("command", recorded("commands"))
def test_a_command_keeps_its_flags(command):
    assert set(recorded("commands")[command]) <= set(probes.flags(command))


def experiment_of(*arguments):
    """What `neuroevo run` would begin."""
    with mock.patch.object(start, "begin") as begin:
        probes.neuroevo("run", *arguments, "--backend", "xla")
    return begin.call_args.args[0]


NETWORK = {
    **{"hidden": (6, 4), "neuron": ("alif", "cuba"), "recurrence": "self", "reset": "subtract", "encoder": "latency"},
    **{"tau": 7.0, "tau_adapt": 70.0, "tau_synapse": 3.0, "tau_spread": 2.0, "readout_tau": 5.0, "threshold": 0.5},
    **{"adaptation": 0.2, "density": 0.5, "ticks": 3, "dt": 0.5, "gain": 1.5, "readout_gain": 2.5},
    **{"evolve": ("weights", "tau"), "precision": "bfloat16"},
}
OPTIONS = {
    **{"generations": 7, "seed": 3, "spike_cost": 0.25, "minutes": 2.0, "target": 9.0, "validate_every": 2},
    **{"validation_episodes": 5, "test_episodes": 6, "checkpoint_seconds": 4.0, "chunk": 2},
}


def test_settings_arrive_as_flags_and_as_arguments():
    words = []
    for name, value in ({f"network.{name}": value for name, value in NETWORK.items()} | OPTIONS).items():
        words += [f"--{name}", *(value if isinstance(value, tuple) else [value])]
    experiment = experiment_of("cartpole", *words)
    assert {name: getattr(experiment.options, name) for name in OPTIONS} == OPTIONS
    for network in (experiment.network, ne.Network(**NETWORK, mask=None)):
        assert {name: getattr(network, name) for name in NETWORK} == NETWORK


def with_values(flags):
    return [word for flag, value in flags.items() if value and value != "(required)" for word in (flag, value)]


@pytest.mark.parametrize("name", recorded("tasks"))
def test_a_task_keeps_its_flags_and_takes_their_values(name):
    flags = recorded("tasks")[name]
    if name == "dataset":
        flags |= {"--task.train": probes.SERIES}
    assert set(flags) <= set(probes.section_flags("task", name))
    if name in probes.TASKS:  # the others need packages of their own
        experiment_of(name, *with_values(flags))


SHIPPED = [path.stem for path in FROZEN.glob("strategies/*.py")]
STRATEGIES = [pytest.param(name, marks=[pytest.mark.slow] * (name not in SHIPPED)) for name in recorded("strategies")]


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_keeps_its_flags_and_takes_their_values(name):
    flags = recorded("strategies")[name]
    assert set(flags) <= set(probes.section_flags("strategy", name))
    experiment_of("cartpole", "--strategy", name, *with_values(flags))


@pytest.mark.parametrize("config", sorted(FROZEN.glob("configs/*.toml")), ids=lambda path: path.name)
def test_a_shipped_config_means_what_it_says(config):
    stated, experiment = tomllib.loads(config.read_text()), experiment_of(config)
    assert experiment.options.generations == stated["generations"]
    for name, value in stated.get("network", {}).items():
        assert getattr(experiment.network, name) == (tuple(value) if isinstance(value, list) else value)
