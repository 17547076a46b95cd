"""What the tests of runs share."""

import contextlib
import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from neuroevo import cli
from neuroevo.runs import config, start
from neuroevo.runs.programs import Programs
from neuroevo.runs.train import Training

FIXTURES = Path(__file__).parent / "fixtures"
TINY = FIXTURES / "tiny.py"
CLOCKED = ("seconds", "generations_per_second", "steps_per_second")
_compiled = {}


def neuroevo(*arguments):
    return cli.main([str(argument) for argument in arguments])


def _programs(experiment):
    described = config.comparable(config.describe(experiment))
    key = repr({k: v for k, v in described.items() if "." in k or k in ("backend", "spike_cost", "chunk")})
    if experiment.start or config.PYTHON in key:
        return Programs(experiment)
    if key not in _compiled:
        _compiled[key] = Programs(experiment)
        _compiled[key].compile()
    programs = copy.copy(_compiled[key])
    programs.experiment, programs.compile = experiment, lambda: None
    return programs


def compiling_once():
    """Compiling is nearly all of a tiny run, so runs of equal settings share their programs."""
    return mock.patch.object(start, "Programs", _programs)


class Crash(BaseException):
    """Passes every handler, as a kill would."""


@contextlib.contextmanager
def after_generation(number, action):
    record = Training.record

    def then(self, line):
        record(self, line)
        if line["generation"] == number:
            action()

    with mock.patch.object(Training, "record", then):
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
