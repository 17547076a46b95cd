"""Neuron models. Each is one elementwise function, from which every back end derives its update."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.base.errors import UsageError, check_number

Values = Mapping[str, Array]
Step = Callable[[Values, Values, Array, float], tuple[Values, Array]]

SURROGATE_SLOPE = 5.0
SPIKE_MARK = "neuroevo.spike"  # see `cell.is_marked`
WEIGHT_NAMES = ("input", "recurrent", "bias")


@dataclass(frozen=True, eq=False)
class Neuron:
    """A neuron model.

    Args:
        step: `step(params, state, current, dt) -> (state, output)`, for one neuron and one tick of `dt` ms.
        state: each state variable's value at rest. The one named "v", or else the first, is recorded as voltage.
        params: each parameter's default. A positive one stays positive when it evolves.
    """

    step: Step
    _: KW_ONLY
    state: Mapping[str, float]
    params: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise UsageError("a Neuron's step must be a function of (params, state, current, dt).")
        if not isinstance(self.state, Mapping) or not self.state or not isinstance(self.params, Mapping):
            raise UsageError("a Neuron's state and params are dicts of numbers, such as state={'v': 0.0}.")
        for name, value in (*self.state.items(), *self.params.items()):
            check_number(f"the neuron's {name!r}", value, low=-jnp.inf)
        for name in self.params:
            if name in WEIGHT_NAMES or not str(name).isidentifier():
                raise UsageError(f"a neuron parameter cannot be named {name!r}. Rename it.")


def spike(excess: Array) -> Array:
    """1 where `excess` (voltage minus threshold) is above zero, else 0, with the SuperSpike surrogate gradient."""
    with jax.named_scope(SPIKE_MARK):
        return _spike(excess)


@jax.custom_jvp
def _spike(excess: Array) -> Array:
    return jnp.where(excess > 0, jnp.float32(1), jnp.float32(0))


@_spike.defjvp
def _superspike(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return spike(primals[0]), tangents[0] / (1 + SURROGATE_SLOPE * jnp.abs(primals[0])) ** 2


def _models(reset: str) -> dict[str, Neuron]:
    def fire(decay: Array, v: Array, current: Array, threshold: Array) -> tuple[Array, Array]:
        v = decay * v + current
        s = spike(v - threshold)
        if reset == "late":  # a whole threshold is gone after the next tick's decay
            return v - s * (threshold / jnp.maximum(decay, 1e-30)), s
        return (jnp.where(s > 0, 0.0, v) if reset == "zero" else v - s * threshold), s

    def lif(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
        v, s = fire(jnp.exp(-dt / p["tau"]), state["v"], current, p["threshold"])
        return {"v": v}, s

    def alif(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
        v, s = fire(jnp.exp(-dt / p["tau"]), state["v"], current, p["threshold"] + p["adaptation"] * state["a"])
        return {"v": v, "a": jnp.exp(-dt / p["tau_adapt"]) * state["a"] + s}, s

    def cuba(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
        keep = jnp.exp(-dt / p["tau_synapse"])
        i = keep * state["i"] + (1 - keep) * current  # unit gain, so that one weight scale serves lif and cuba
        v, s = fire(jnp.exp(-dt / p["tau"]), state["v"], i, p["threshold"])
        return {"v": v, "i": i}, s

    def rf(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
        """Resonate-and-fire: v + iu is a damped oscillation. It spikes while v is over the threshold, with no reset."""
        keep, angle = jnp.exp(-dt / p["tau"]), 2 * jnp.pi * dt / p["period"]
        along, across = keep * jnp.cos(angle), keep * jnp.sin(angle)
        v = along * state["v"] - across * state["u"] + current
        return {"v": v, "u": across * state["v"] + along * state["u"]}, spike(v - p["threshold"])

    def relu(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
        return {"v": current}, jnp.where(current > 0, current, 0.0)

    def li(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
        keep = jnp.exp(-dt / p["tau"])
        v = keep * state["v"] + (1 - keep) * current
        return {"v": v}, v

    leaky: dict[str, Any] = {"tau": 10.0, "threshold": 1.0}
    return {
        "lif": Neuron(lif, state={"v": 0.0}, params=leaky),
        "alif": Neuron(alif, state={"v": 0.0, "a": 0.0}, params=leaky | {"tau_adapt": 100.0, "adaptation": 0.1}),
        "cuba": Neuron(cuba, state={"v": 0.0, "i": 0.0}, params=leaky | {"tau_synapse": 5.0}),
        "rf": Neuron(rf, state={"v": 0.0, "u": 0.0}, params=leaky | {"period": 14.0}),
        "relu": Neuron(relu, state={"v": 0.0}),
        "li": Neuron(li, state={"v": 0.0}, params={"tau": 10.0}),
    }


MODELS = {reset: _models(reset) for reset in ("zero", "subtract", "late")}
