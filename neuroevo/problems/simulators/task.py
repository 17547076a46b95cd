"""A task from a simulator with Gymnasium's interface."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from neuroevo.base import devices, machine, plugins
from neuroevo.base.errors import UsageError, check_count, check_number, require
from neuroevo.data.examples import origin_between
from neuroevo.model import observations
from neuroevo.model.decoding import Decoding
from neuroevo.model.spaces import LARGEST
from neuroevo.problems.defaults import for_simulator
from neuroevo.problems.simulators import simulator as simulators
from neuroevo.problems.simulators.messages import Request, Source
from neuroevo.problems.simulators.pool import Pool
from neuroevo.problems.simulators.simulator import Moment, Simulator
from neuroevo.problems.simulators.survey import USUAL_LIMIT, VARIES_BY_ITSELF, Survey
from neuroevo.problems.task import Task

FAR_CONSTANT = 2.0**16  # from here on, float32's steps are a hundredth or so


def simulator(
    env: Callable[..., Any] | str | Any,
    *,
    arguments: Mapping[str, Any] | None = None,
    steps: int | None = None,
    episodes: int = 1,
    workers: int | None = None,
    timeout: float = 60.0,
    defaults: Mapping[str, Any] | None = None,
) -> Task:
    """A task whose fitness is the mean return of some episodes of a simulator that is no JAX function.

    Args:
        env: an id of Gymnasium's, "file.py:make", a function or class that makes the simulator, or one that is made.
        arguments: keyword arguments for making it.
        steps: the longest episode. By default the simulator's own limit, or else 1,000.
        episodes: episodes for each candidate in each generation.
        workers: processes on each host, each with one simulator. By default one for each core.
        timeout: the seconds that one `reset` or `step` may take before it counts as a hang.
        defaults: tuned settings, as for `ne.Task`.
    """
    if os.name != "posix":
        raise UsageError("simulators need Linux or macOS. On Windows, use WSL.")
    require("psutil", "gymnasium")  # for the workers
    devices.claim_cores()
    check_count("task.episodes", episodes, high=10**6)
    check_number("task.timeout", timeout, strict=True)
    if steps is not None:
        check_count("task.steps", steps, high=10**9)
    if workers is not None:
        check_count("task.workers", workers, high=4096)
    source = Source(_located(env), dict(arguments or {}), steps)

    def pool(source: Source) -> Pool:
        return Pool(simulators.pickled(source, "simulator"), Path.cwd(), workers or machine.cores(), timeout)

    survey: Survey = pool(source).map([Request("survey")])[0]
    if survey.source is None:
        if pool(source).map([Request("survey")])[0].digest == survey.digest:  # so it is not chance that varies them
            raise UsageError(VARIES_BY_ITSELF)
        warnings.warn(
            "the simulator plays another episode for the same seed and actions. Candidates are then compared on "
            "unequal episodes, and a run cannot be repeated. Draw all its randomness from reset's seed.",
            stacklevel=1,
        )
    source, limit = source._replace(**survey.source or {}), steps or survey.steps
    decoding = Decoding.for_spaces(survey.observations.counted_from(_origin(survey)), survey.actions)
    return Task(
        _no_function,
        inputs=observations.size(decoding.observation or ()),
        outputs=survey.actions.outputs,
        render=_render if survey.renders else None,
        defaults=defaults,
        _suggest=for_simulator,
        decoding=decoding,
        simulator=Simulator(pool(source), survey, limit or USUAL_LIMIT, episodes, limit is None),
    )


def _origin(survey: Survey) -> np.ndarray:
    """For each number of an observation, what to take off it so that float32 can tell its values apart."""
    # One that has not varied yet may do so later.
    is_far = (survey.least == survey.most) & (np.abs(survey.least) > FAR_CONSTANT) & (np.abs(survey.least) < LARGEST)
    return np.where(is_far, survey.least, origin_between(survey.least, survey.most))


def _located(env: Any) -> Any:
    """What a worker can find: a full path, and for an id that this program has registered, its entry."""
    if plugins.is_file(env):
        return plugins.absolute(env)
    if isinstance(env, str):
        spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(env)
        module, _, name = str(getattr(spec, "entry_point", "")).partition(":")
        if spec and (module == "__main__" or module.startswith("neuroevo_plugin_")):  # no worker could import it
            return dataclasses.replace(spec, entry_point=getattr(sys.modules[module], name))
        return spec or env
    if not (callable(env) or hasattr(env, "step") or hasattr(env, "entry_point")):
        raise UsageError(f"task.env must be an id of Gymnasium's, file.py:make or a function, but is {env!r}.")
    return env


def _render(moment: Moment) -> np.ndarray:
    return moment.film.frame(moment.step)


def _no_function(*_: object) -> NoReturn:
    raise UsageError(
        "a simulator is no JAX function, so it can be neither compiled into a loop nor differentiated. "
        "Evolve on it with ne.evolve or `neuroevo run`, and score a policy with ne.evaluate."
    )
