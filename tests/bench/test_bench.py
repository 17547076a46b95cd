"""`neuroevo bench`, against NumPy, a clock that the test moves, and runs that the test starts itself."""

import ast
import dataclasses
import importlib
import json
import math
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

import neuroevo as ne
from neuroevo.bench import baseline, indrnn, parity, timing, workloads
from neuroevo.bench.workloads import Workload
from neuroevo.cli import main
from neuroevo.kernels import events

CONTROL = Workload(population=4, batch=2, steps=15, ticks=3, inputs=5, hidden=6, outputs=1)
SPIKES = Workload(population=8, batch=8, steps=12, ticks=1, inputs=40, hidden=6, outputs=3)


def rows(capsys, command):
    assert main(["bench", *command.split(), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def tick(weights, voltage, spikes, x):
    voltage = 0.9 * voltage + x @ weights["input"] + spikes @ weights["recurrent"]
    return np.where(voltage > 1, 0.0, voltage), 1.0 * (voltage > 1)


def swing_return(weights, start):
    """The cart-pole's equations as a linear system in the two accelerations, from its masses and length."""
    cart, pole, length, gravity, friction = 0.5, 0.5, 0.6, 9.82, 0.1
    (x, speed, angle, spin), voltage, spikes, total = start, 0.0, np.zeros(CONTROL.hidden), 0.0
    for _ in range(CONTROL.steps):
        sin, cos, counts = math.sin(angle), math.cos(angle), 0.0
        for _ in range(CONTROL.ticks):
            voltage, spikes = tick(weights, voltage, spikes, np.tanh([x, speed, cos, sin, spin]))
            counts = counts + spikes
        force = 10 * np.clip(counts @ weights["output"][:, 0] / CONTROL.ticks, -1, 1) - friction * speed
        inertia = [[cart + pole, -pole * length * cos / 2], [-cos / 2, length / 3]]
        linear, angular = np.linalg.solve(inertia, [force - pole * length * spin**2 * sin / 2, gravity * sin / 2])
        x, speed, angle, spin = np.array([x, speed, angle, spin]) + 0.01 * np.array([speed, linear, spin, angular])
        total += (math.cos(angle) + 1) / 2
    return total


def log_likelihood(weights, train, label):
    voltage, spikes, counts = 0.0, np.zeros(SPIKES.hidden), 0.0
    for x in train:
        voltage, spikes = tick(weights, voltage, spikes, x)
        counts = counts + spikes
    logits = counts @ weights["output"] / SPIKES.steps
    return logits[label] - math.log(np.exp(logits).sum())


@pytest.mark.parametrize("shape", [CONTROL, SPIKES])
def test_the_baseline_computes_the_whole_workload(shape):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    sizes = {"input": shape.inputs, "recurrent": shape.hidden, "output": shape.hidden}
    weights = {k: rng.normal(size=(n, shape.outputs if k == "output" else shape.hidden)) for k, n in sizes.items()}
    if shape.closed_loop:
        starts = [np.array(workloads.hanging(k), float) for k in jax.random.split(key, shape.batch)]
        expected = np.mean([swing_return(weights, start) for start in starts])
    else:
        x, y = workloads.spike_trains(shape)
        assert x.mean() == pytest.approx(0.05, abs=0.003)
        expected = np.mean([log_likelihood(weights, x[i], y[i]) for i in jax.random.choice(key, 512, (shape.batch,))])
    assert jax.jit(baseline.fitness_of(shape))(weights, key) == pytest.approx(expected, rel=1e-4)


def test_compiling_is_no_part_of_a_time_and_an_outlier_does_not_move_it(monkeypatch):
    clock, durations = SimpleNamespace(now=0.0), iter([30.0, 2.0, 50.0, 1.0])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call():
        clock.now += next(durations)

    assert timing.compiled("xla", call, timing.Effort(3))() == timing.Speed("xla", seconds=2.0, start_seconds=30.0)


def test_the_headline_is_the_median_seed_of_generations_20_to_60_beside_the_baseline(capsys, monkeypatch):
    def evolve(task, network, strategy, *, seed, callback, out, quiet, backend):
        """Takes any further setting as a mistake. Outside the window, generations take 9 s and fire at 90%."""
        history, clock = [], 0.0
        for generation in range(1, 301):
            seconds, rate = [(0.5, 0.3), (0.1, 0.1), (0.2, 0.05)][seed] if 20 < generation <= 60 else (9.0, 0.9)
            clock += seconds + 0.5 * (generation % 10 == 0)  # validation
            history.append({"seconds": clock, "generations_per_second": 1 / seconds, "firing_rate": rate})
            if callback(SimpleNamespace(generation=generation)):
                return SimpleNamespace(history=history, result={"backend": "events"})

    monkeypatch.setattr(timing, "ne", SimpleNamespace(evolve=evolve, strategy=ne.strategy))
    monkeypatch.setattr(baseline, "compiled", lambda *_: lambda: timing.Speed("baseline", 5.0, 1.0))
    _, ours = rows(capsys, "control-64 --strategies open_es --no-split")
    expected = {"seconds": 0.25, "step_seconds": 0.2, "speedup": 20, "firing_rate": 0.1, "steps_per_second": 1_024_000}
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_a_timed_run_is_the_start_of_a_users_default_run(capsys, tmp_path):
    _, ours = rows(capsys, "control-64 --population 4 --steps 5 --strategies open_es --seeds 7 --repeats 1")
    task = workloads.task(workloads.WORKLOADS["control-64"]._replace(steps=5))
    network, strategy = ne.Network(hidden=(64,), ticks=4), ne.strategy("open_es", population=4)
    history = ne.evolve(task, network, strategy, seed=7, out=tmp_path, quiet=True).history
    assert len(history) > 60
    assert ours["firing_rate"] == pytest.approx(np.mean([line["firing_rate"] for line in history[20:60]]), rel=1e-6)
    assert ours["backend"] == "events" and 0 < ours["step_seconds"] < ours["seconds"]


@pytest.mark.slow
def test_the_check_fails_a_kernel_that_is_slightly_wrong(capsys):
    run = events.run

    def leaky(spec, layer, *rest):
        return run(spec, layer._replace(bias=layer.bias + 0.01), *rest)

    flags = "--check --no-baseline --population 8 --batch 8 --steps 8 --strategies open_es --backends events"
    with mock.patch.object(events, "run", leaky):
        assert main(["bench", "spikes-128", *flags.split()]) == 1
    assert "events disagrees" in capsys.readouterr().err


def test_episodes_that_miss_the_whole_kernel_are_named(recwarn):
    task, network = workloads.task(CONTROL), workloads.network(CONTROL)
    workloads.warn_if_stepwise(task, network, "events")
    assert not recwarn
    with pytest.warns(UserWarning, match="step by step: its reason"):
        workloads.warn_if_stepwise(dataclasses.replace(task, why_stepwise=lambda *_: "its reason"), network, "events")


def test_indrnn_refuses_to_time_a_wrong_result(monkeypatch):
    once = timing.Effort(1, 0.0)
    assert indrnn.compiled("xla", 4, once)().seconds > 0
    monkeypatch.setattr(indrnn, "_through_op", lambda backend, x, u: jax.nn.relu(x))
    with pytest.raises(RuntimeError, match="wrong IndRNN"):
        indrnn.compiled("xla", 4, once)


def test_the_workloads_are_timed_through_the_public_interface():
    for path in (Path(module.__file__) for module in (workloads, baseline, timing)):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("neuroevo"):
                assert node.module.startswith("neuroevo.bench") or node.names[0].name == "pallas", path
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                assert node.attr in ("_replace", "_asdict") or ast.unparse(node.value) == "self", (path, node.attr)


@pytest.mark.parametrize("name", sorted(path.stem for path in Path(timing.__file__).parent.glob("scripts/*.py")))
def test_what_a_script_imports_exists(name):
    try:
        script = importlib.import_module(f"neuroevo.bench.scripts.{name}")
    except ModuleNotFoundError as error:
        assert not error.name.startswith("neuroevo")
        pytest.skip(f"it needs {error.name}")
    modules = {key: value for key, value in vars(script).items() if isinstance(value, ModuleType)}
    for node in ast.walk(ast.parse(Path(script.__file__).read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            assert hasattr(modules[node.value.id], node.attr), ast.unparse(node)


def test_every_kind_of_kernel_names_a_real_network_and_workload():
    for kind in parity.KINDS.values():
        assert ne.Network(**kind.network) and kind.workload in workloads.WORKLOADS


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("control-65", "Did you mean 'control-64'"),
        ("--window 60 20", "the last of --window"),
        ("--rates 0", "--rates must be"),
        ("--seeds -1", "--seeds must be"),
        ("--only parity", "Add --report"),
        ("--report r.md --population 4", "does not take --population"),
        ("--report r.md --minutes nan", "--minutes must be"),
        ("--report .", "no plain file"),
        ("--report absent/r.md", "no writable folder"),
    ],
)
def test_a_wrong_flag_is_named(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *flags.split()]) == 2
    assert message in capsys.readouterr().err
