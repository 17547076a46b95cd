"""What the tests of stored runs share with fixtures/make_runs.py, which writes those runs."""

import contextlib
import io
import json

import neuroevo as ne
from neuroevo import cli

RESUMED_GENERATIONS = 3


def printed(*arguments):
    """What a command prints. It must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main([str(argument) for argument in arguments]) == 0, arguments
    return output.getvalue()


def evaluated(run, *flags):
    return json.loads(printed("eval", run, "--json", "--backend", "xla", *flags))


def resumed(run, *flags):
    """The metrics a few generations further on, without those that a clock gives."""
    generations = len(ne.load(run).history) + RESUMED_GENERATIONS
    printed("resume", run, "--generations", generations, "--quiet", *flags)
    return {name: value for name, value in ne.load(run).history[-1].items() if "second" not in name}
