"""Constructs an evosax algorithm and its `Params` from our settings."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array

from neuroevo.base.errors import UsageError, unknown
from neuroevo.search.evosax import quirks, shaping
from neuroevo.search.evosax.records import Algorithm, EvosaxParams, Settings, Setup
from neuroevo.search.strategy import tunable

# What each makes of a gradient, before the step size.
OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {"adam": optax.scale_by_adam, "sgd": optax.identity}


@dataclass(frozen=True, eq=False)
class Built:
    """An algorithm for genomes of one size. It holds no tracers, even if it was built under jit."""

    setup: Setup
    es: Algorithm
    fixed_params: EvosaxParams  # with evosax's defaults where a field follows from sigma

    def params(self) -> EvosaxParams:
        """Step sizes enter while a program is traced, so that runs that differ in them can share it."""
        derived = quirks.params_from_sigma(self.es, self.fixed_params, self.setup.sigma(0))
        derived = {name: value for name, value in derived.items() if name not in self.setup.settings}
        if "std_lr" in self.setup.settings and hasattr(self.fixed_params, "std_lr"):  # sigma's own step size
            derived["std_lr"] = tunable(self.setup.settings["std_lr"])
        return self.fixed_params.replace(**derived)


def build(setup: Setup, size: int) -> Built:
    """The algorithm on flat vectors of `size` genes."""
    with jax.enable_x64(False):
        with jax.ensure_compile_time_eval():
            es = _construct(setup, size)
        es.fitness_shaping_fn = shaping.replacement(es, share_ties=setup.separable)
        taken = {*quirks.arguments(setup.algorithm), "elite_ratio"}
        fields = {name: value for name, value in setup.settings.items() if name not in taken}
        return Built(setup, es, _params(es, setup.algorithm, fields))


def _construct(setup: Setup, size: int) -> Algorithm:
    algorithm = setup.algorithm
    searches, unit = quirks.searches(algorithm, setup.settings), quirks.std_unit(algorithm, size)
    first_sigma = float(setup.sigma(0))
    offered = {
        "num_populations": searches,
        "sigma": first_sigma,
        "std_schedule": lambda generation: unit * setup.sigma(generation),
        "sampling_fn": lambda key: first_sigma * jax.random.normal(key, (size,)),
    }
    if setup.optimizer:
        offered["optimizer"] = _optimizer(setup.optimizer, setup)
    known = quirks.arguments(algorithm)
    given = {name: value for name, value in {**offered, **setup.settings}.items() if name in known}
    try:
        es = quirks.mended_class(algorithm)(
            population_size=setup.population // searches, solution=jnp.zeros(size, jnp.float32), **given
        )
    except AssertionError as error:
        raise UsageError(f"{algorithm.__name__} refuses its settings. {error}".strip()) from None
    if "elite_ratio" in setup.settings and "elite_ratio" not in known:
        es.elite_ratio = setup.settings["elite_ratio"]
    return es


def _optimizer(name: str, setup: Setup) -> optax.GradientTransformation:
    """At the first generation's step size. `updates` applies the schedule."""

    def descend(direction: Array, _: Array | None) -> Array:
        return -setup.learning_rate(0) * direction

    return optax.chain(OPTIMIZERS[name](), optax.stateless_with_tree_map(descend))


def _params(es: Algorithm, algorithm: type, given: Settings) -> EvosaxParams:
    def compute() -> EvosaxParams:
        defaults = es.default_params
        fields = [field.name for field in dataclasses.fields(defaults)]
        for name in given:
            if name not in fields:
                raise unknown(f"setting of {algorithm.__name__}:", name, [*fields, *quirks.arguments(algorithm)])
        return defaults.replace(**{**quirks.mended_params(es, defaults), **given})

    try:  # one compilation, instead of one for each of up to a hundred operations
        return jax.device_get(jax.jit(compute).lower().compile()())
    except jax.errors.JAXTypeError:  # LM_MA_ES takes a shape from an array
        with jax.ensure_compile_time_eval():
            return jax.device_get(compute())
