"""Learning rules. Each is one elementwise function, from which every back end derives how synapses change."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from neuroevo.base.errors import UsageError, check_choice, check_number, unknown
from neuroevo.kernels import cell
from neuroevo.kernels.cell import SCALAR, Cell
from neuroevo.kernels.neurons import Values

Step = Callable[[Values, Values, Array, Array, Array, float], Values]

STRENGTH = "strength"  # the parameter of a plastic matrix that multiplies its synapses' `w`
LIMIT = 4.0  # the built-in rules keep `w` within this distance of zero


@dataclass(frozen=True, eq=False)
class Rule:
    """A learning rule. A synapse's weight is its evolved one, plus the matrix's strength times the state `w`.

    Args:
        step: `step(params, state, pre, post, modulator, dt) -> state`, for one synapse and one input step of `dt` ms.
            `pre` and `post` are the mean activity on either side of it in that step.
        state: each state variable's value when an episode starts. One is named "w".
        params: each coefficient's default. A positive one stays positive when it evolves.
        shared: the coefficients that have one value for a whole matrix. The others have one for each synapse.
    """

    step: Step
    _: KW_ONLY
    state: Mapping[str, float] = field(default_factory=lambda: {"w": 0.0})
    params: Mapping[str, float] = field(default_factory=dict)
    shared: Sequence[str] = ()

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.step).bind(*range(6))
        except TypeError:
            raise UsageError("a Rule's step must be a function of (params, state, pre, post, modulator, dt).") from None
        if not isinstance(self.state, Mapping) or "w" not in self.state or not isinstance(self.params, Mapping):
            raise UsageError("a Rule's state and params are dicts of numbers, and its state has w: state={'w': 0.0}.")
        for name, value in (*self.state.items(), *self.params.items()):
            check_number(f"the rule's {name!r}", value, low=-jnp.inf)
        for name in self.params:
            if name in (STRENGTH, "peak") or not str(name).isidentifier():
                raise UsageError(f"a rule's coefficient cannot be named {name!r}. Rename it.")
        object.__setattr__(self, "shared", (self.shared,) if isinstance(self.shared, str) else tuple(self.shared))
        for name in self.shared:
            check_choice("shared coefficient", name, self.params)


def _changed(p: Values, state: Values, change: Array, dt: float) -> Array:
    return jnp.clip(jnp.exp(-dt / p["tau"]) * state["w"] + p["rate"] * change, -LIMIT, LIMIT)


def _hebb(p: Values, state: Values, pre: Array, post: Array, modulator: Array, dt: float) -> Values:
    change = (p["a"] * post + p["b"]) * pre + (p["c"] * post + p["d"])
    return {"w": _changed(p, state, change, dt)}


def _stdp(p: Values, state: Values, pre: Array, post: Array, modulator: Array, dt: float) -> Values:
    x, y = jnp.exp(-dt / p["tau_plus"]) * state["x"], jnp.exp(-dt / p["tau_minus"]) * state["y"]
    change = p["plus"] * x * post - p["minus"] * y * pre
    return {"w": _changed(p, state, change, dt), "x": x + pre, "y": y + post}


def _modulated(p: Values, state: Values, pre: Array, post: Array, modulator: Array, dt: float) -> Values:
    """The trace e is from earlier steps, since a reward is only observed in the step after its action."""
    change = modulator * (p["a"] * state["e"] + p["b"] * pre)
    return {"w": _changed(p, state, change, dt), "e": jnp.exp(-dt / p["tau_trace"]) * state["e"] + pre * post}


_COMMON = {"rate": 1.0, "tau": 4000.0}
RULES = {
    "hebb": Rule(_hebb, params=dict.fromkeys("abcd", 0.0) | _COMMON, shared=tuple(_COMMON)),
    "stdp": Rule(
        _stdp,
        state=dict.fromkeys("wxy", 0.0),
        params={"plus": 0.0, "minus": 0.0, "tau_plus": 20.0, "tau_minus": 20.0} | _COMMON,
        shared=("tau_plus", "tau_minus", *_COMMON),
    ),
    "modulated": Rule(
        _modulated,
        state=dict.fromkeys("we", 0.0),
        params={"a": 1.0, "b": 0.0, "tau_trace": 2.0} | _COMMON,
        shared=("tau_trace", *_COMMON),
    ),
}


def state_names(rule: Rule) -> list[str]:
    """A rule's state variables in the order of its traced form, which has `w` first."""
    return sorted(rule.state, key=lambda name: name != "w")


@functools.lru_cache(maxsize=128)
def trace(rule: Rule, dt: float) -> Cell:
    """Traces and checks a rule for steps of `dt` ms, as `(*coefficients, *state, pre, post, modulator) -> state`."""
    names = state_names(rule)

    def step(params: Values, values: Sequence[Array]) -> list[Array]:
        *state, pre, post, modulator = values
        try:
            result: Any = rule.step(params, dict(zip(names, state, strict=True)), pre, post, modulator, dt)
        except KeyError as error:
            raise unknown("name in a rule's step", error.args[0], [*rule.params, *names]) from None
        if not isinstance(result, Mapping) or set(result) != set(names):
            raise UsageError(f"a rule's step must return its new state, as a dict with the keys {names}.")
        results = [jnp.asarray(result[name], jnp.float32) for name in names]
        if any(value.shape for value in results):
            raise UsageError("a rule's step must be elementwise: given scalars, it has to return scalars.")
        return results

    with cell.plain_tracing():
        traced = cell.staged(step, rule.params, tuple(float(rule.state[name]) for name in names), 3)
    if rule not in RULES.values():
        _require_finite(rule, dt)
    return traced


def _require_finite(rule: Rule, dt: float) -> None:
    """A NaN in the weights would pass for a network that always chooses its first action."""
    with jax.ensure_compile_time_eval():
        params, state = ({name: jnp.float32(x) for name, x in each.items()} for each in (rule.params, rule.state))
        for pre, post in itertools.product((0, 1), repeat=2):
            after = rule.step(dict(params), dict(state), jnp.float32(pre), jnp.float32(post), jnp.float32(0), dt)
            if not all(map(math.isfinite, after.values())):
                raise UsageError(
                    f"the rule's step is not finite for pre = {pre} and post = {post}. Look for a division by zero."
                )


def _reads(jaxpr: Jaxpr, result: int | None = None) -> list[bool]:
    """For each argument, whether this result depends on it, or whether any does."""
    return dce_jaxpr(jaxpr, [result in (None, k) for k in range(len(jaxpr.outvars))])[1]


def is_modulated(traced: Cell) -> bool:
    return _reads(traced.jaxpr.jaxpr)[-1]


def coefficients(traced: Cell, params: Values, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """What the update needs of the parameters: `[I, N]` each, or `[1, 1]` if it follows from shared ones alone."""
    with cell.plain_tracing():
        early = jax.make_jaxpr(traced.early)(dict.fromkeys(params, SCALAR)).jaxpr
    varies = [value.size > 1 for value in jax.tree.leaves(params)]
    whole = {name: jnp.broadcast_to(value, shape) for name, value in params.items()}
    found = jax.vmap(jax.vmap(traced.early, axis_size=shape[1]), axis_size=shape[0])(whole)
    return tuple(
        value if any(a and b for a, b in zip(_reads(early, k), varies, strict=True)) else value[:1, :1]
        for k, value in enumerate(found)
    )
