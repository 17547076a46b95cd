"""What the tests of runs share."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from neuroevo import cli
from neuroevo.runs import config, prepared
from neuroevo.runs.loop import Training

FIXTURES = Path(__file__).parent / "fixtures"
TINY = FIXTURES / "tiny.py"
CLOCKED = ("seconds", "generations_per_second", "steps_per_second")
_traced, _trace = {}, prepared.trace


def neuroevo(*arguments):
    return cli.main([str(argument) for argument in arguments])


def _trace_once(experiment):
    described = config.comparable(config.describe(experiment))
    shaping = ("task", "strategy", "backend", "spike_cost", "firing_target", "chunk", "mismatch", "dead")
    shaping += ("objectives", "descriptors")
    key = repr({name: value for name, value in described.items() if "." in name or name in shaping})
    if experiment.start or config.PYTHON in key:
        return _trace(experiment)
    key = key, experiment.task.fitness.__code__
    if key not in _traced:
        _traced[key] = _trace(experiment)
    return _traced[key]


def compiling_once():
    """Tracing is nearly all of a tiny run, so runs of equal settings share their programs."""
    return mock.patch.object(prepared, "trace", _trace_once)


class Crash(BaseException):
    """Passes every handler, as a kill would."""


@contextlib.contextmanager
def after_generation(number, action):
    record, advance = Training.record, Training.advance

    def no_further(self, most):
        left = (number or 0) - self.finished.generation
        return advance(self, min(most, left) if left > 0 else most)

    def then(self, after, lines):
        record(self, after, lines)
        if after.generation == number:
            action()

    with mock.patch.multiple(Training, record=then, advance=no_further):
        yield


@contextlib.contextmanager
def crash_after(number):
    with pytest.raises(Crash), after_generation(number, mock.Mock(side_effect=Crash)):
        yield


def history(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name not in CLOCKED} for line in lines]


def result(folder):
    return json.loads((folder / "result.json").read_text())


def outcome(folder):
    """All that must not depend on interruptions."""
    return (folder / "policy.npz").read_bytes(), history(folder), result(folder)["test_score"]


@contextlib.contextmanager
def python(*arguments, devices=2, **environment):
    """A real process, which does not outlive the test."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | environment
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def ended(child):
    output = child.communicate(timeout=600)[0]
    return child.returncode, output


def wait_for(folder, generation, child):
    path = folder / "metrics.jsonl"
    while not path.exists() or path.read_bytes().count(b"\n") < generation:
        assert child.poll() is None, child.communicate()[0]
        time.sleep(0.02)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def pair(*arguments, **environment):
    """Two commands, with two devices and one."""
    command = ["-m", "neuroevo", *arguments, "--coordinator", free_address(), "--processes", 2, "--rank"]
    with python(*command, 0, **environment) as first, python(*command, 1, devices=1, **environment) as second:
        yield first, second
