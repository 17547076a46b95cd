"""An evosax class's own settings, as the signature of a function that makes its strategy."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from evosax import algorithms as ea

from neuroevo.base.errors import check_number
from neuroevo.base.settings import REQUIRED, Setting
from neuroevo.search.evosax import building, quirks
from neuroevo.search.evosax.bridge import OWN, from_evosax
from neuroevo.search.evosax.records import Setup
from neuroevo.search.strategy import Strategy, schedule

POPULATION, SIGMA, HORIZON = 128, 0.2, 1000
# Set from `population`, `sigma` and `horizon`; and a path, which evosax would unpickle.
HIDDEN = {"population_size", "std_init", "radius_max", "scale_factor", "num_generations", "params_path"}
# The type of a setting, by its annotation, which may be a string.
NUMBERS: dict[object, type] = {bool: bool, int: int, int | None: int, float: float}
NUMBERS |= {"bool": bool, "int": int, "float": float}


def registry() -> dict[str, type]:
    return {name.lower(): algorithm for name, algorithm in ea.algorithms.items()}


@functools.cache
def factory(algorithm: type) -> Callable[..., Strategy]:
    """A function like those in strategies/: its arguments are the settings, and its docstring explains them."""
    known, shared = quirks.arguments(algorithm), _shared(algorithm)
    settings = shared | {name: own for name, own in _own(algorithm).items() if name not in {*HIDDEN, *shared}}

    def make(**given: Any) -> Strategy:
        chosen = {name: setting.default for name, setting in settings.items()} | given
        chosen = {name: value for name, value in chosen.items() if value is not None}
        for name, value in chosen.items():
            if isinstance(value, float):
                check_number(f"strategy.{name}", value, low=-np.inf)
        horizon = chosen.pop("horizon", HORIZON)
        chosen = {name if name in shared else OWN + name: value for name, value in chosen.items()}
        for name in ("sigma", "learning_rate"):
            if f"{name}_decay" in shared:
                chosen[name] = schedule(chosen[name], chosen.pop(f"{name}_decay"), horizon, name=name)
        if "num_generations" in known:
            chosen["num_generations"] = horizon + 1
        return from_evosax(algorithm, **chosen)

    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=setting.kind)
        for name, setting in settings.items()
    ]
    make.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    summary = (algorithm.__doc__ or algorithm.__name__).strip().partition("\n")[0]
    make.__doc__ = "\n".join([summary, "", "Args:", *(f"    {name}: {s.help}" for name, s in settings.items())])
    return make


def _shared(algorithm: type) -> dict[str, Setting]:
    """The settings that are ours, and mean the same for every algorithm that has them."""
    known = quirks.arguments(algorithm)
    found = {
        "population": Setting(int, POPULATION, "candidates in a generation."),
        "sigma": Setting(float, SIGMA, "the deviation of mutations at the start."),
    }
    if "std_schedule" in known:
        found["sigma_decay"] = Setting(float, 1.0, "the share of sigma that is left at the horizon.")
    # A subclass with a learning_rate of its own keeps that name.
    if "optimizer" in known and "learning_rate" not in known and not quirks.keeps_population(algorithm):
        optimizer, rate = quirks.default_optimizer(algorithm)
        found |= {
            "optimizer": Setting(Literal["adam", "sgd"], optimizer, "what turns the gradient into a step."),
            "learning_rate": Setting(float, rate, "the optimiser's step size at the start."),
            "learning_rate_decay": Setting(float, 1.0, "the share of the step size that is left at the horizon."),
            "weight_decay": Setting(float, 0.0, "the pull towards zero, as in AdamW."),
        }
    if {"std_schedule", "optimizer", "num_generations"} & set(known):
        found["horizon"] = Setting(int, HORIZON, "the generations that the schedules span (those of the run).")
    return found


def _own(algorithm: type) -> dict[str, Setting]:
    """The plain numbers among the constructor's arguments and the `Params`. None leaves a default as it is."""
    found: dict[str, Setting] = {}
    for name, parameter in quirks.arguments(algorithm).items():
        kind = NUMBERS.get(parameter.annotation)
        default = quirks.searches(algorithm, {}) if name == "num_populations" else parameter.default
        if name not in HIDDEN and (kind or type(default) in (*NUMBERS, str)):
            found[name] = Setting(kind or type(default), default, "an argument of the algorithm's constructor.")
    if any(setting.default is REQUIRED for setting in found.values()):
        return found  # there is no instance to ask for its Params
    constant = schedule(SIGMA, 1.0, 1)
    setup = Setup(algorithm=algorithm, population=POPULATION, sigma=constant, learning_rate=constant, settings={})
    sample = building.build(setup, size=8)
    es, params = sample.es, sample.fixed_params
    if es.elite_ratio < 1 and not isinstance(es, ea.CMA_ES | ea.CR_FM_NES | ea.MR15_GA):  # these fix or ignore it
        found["elite_ratio"] = Setting(float, es.elite_ratio, "the share of the population that is selected.")
    for field in dataclasses.fields(params):
        value = getattr(params, field.name)
        if isinstance(value, int | float | np.ndarray | np.generic) and np.ndim(value) == 0:
            found.setdefault(field.name, Setting(NUMBERS.get(field.type, float), None, "a field of its Params."))
    return found
