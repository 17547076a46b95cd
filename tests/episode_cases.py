"""Random small environments and networks, for comparing an episode kernel with the step-by-step loop."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import neuroevo as ne
from neuroevo.kernels.layer import LowRank
from neuroevo.model.net import build
from neuroevo.model.network import layers
from neuroevo.model.parameters import table as parameter_table

CANDIDATES = 5


class Body(NamedTuple):
    position: jax.Array
    time: jax.Array
    tired: jax.Array


def environment(seed: int) -> ne.Task:
    """A few random laws of motion, one after another, with random actions, observations, noise and ends."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 5))
    matrix, table = np.float32(rng.normal(size=(size, size)) / 2), np.float32(rng.normal(size=(6, size)))
    actions = [ne.Continuous(size, -0.5, 2.0), ne.Discrete(6), ne.Discrete((3, 2))][rng.integers(3)]

    def runge_kutta(key, x, time):
        def slope(x):
            return matrix @ jnp.sin(x)

        return lax.fori_loop(0, 2, lambda _, x: x + 0.1 * slope(x + 0.05 * slope(x)), x)

    laws = [
        runge_kutta,
        lambda key, x, time: x + 0.3 * jax.random.normal(key, x.shape),
        lambda key, x, time: jnp.where(jax.random.bernoulli(key, jax.nn.sigmoid(x)), x, -x / 2),
        lambda key, x, time: x.at[jax.random.categorical(key, x)].add(-0.5),
        lambda key, x, time: (x + np.pi) % (2 * np.pi) - np.pi,
        lambda key, x, time: x + 0.2 * jnp.asarray(table)[time % 6],
        lambda key, x, time: lax.cond(time % 3 == 0, jnp.flip, lambda x: 0.9 * x, x),
        lambda key, x, time: x / jnp.maximum(jnp.linalg.norm(x) / 2, 1.0),
        lambda key, x, time: x.at[0].set(jnp.arctan2(x[0], x[1] + 4)),
    ]
    chosen = [laws[i] for i in rng.choice(len(laws), 3, replace=False)]
    views = [lambda body: body.position, lambda body: body._asdict(), lambda body: (body.position > 0, body.tired)]
    view, limit = views[rng.integers(3)], rng.uniform(1.5, 4)

    def reset(key):
        body = Body(jax.random.uniform(key, (size,), minval=-1.0), jnp.int32(0), jnp.bool_(False))
        return {"body": body, "effort": 0}, view(body)

    def step(key, state, action):
        body = state["body"]
        push = action if isinstance(actions, ne.Continuous) else jnp.asarray(table)[action.sum()]
        x = body.position + 0.2 * push
        for law, own in zip(chosen, jax.random.split(key, 3), strict=True):
            x = law(own, x, body.time)
        effort = state["effort"] + jnp.abs(push).mean()
        body = Body(x, body.time + 1, effort > 5)
        done = jnp.abs(x).max() > limit
        x = jnp.where(done, jnp.nan, x)  # nothing after the end may count
        state = {"body": body._replace(position=x), "effort": effort}
        return state, view(body), jnp.exp(-(body.position[0] ** 2)) + 0.1 * push[0], done, {"tired": body.tired}

    return ne.control(reset, step, actions=actions, steps=int(rng.integers(10, 30)), episodes=int(rng.integers(1, 6)))


def network(seed: int) -> ne.Network:
    rng = np.random.default_rng([seed, 1])
    hidden = tuple(rng.choice([3, 16, 33, 64, 70], rng.integers(1, 3)).tolist())
    return ne.Network(
        hidden=hidden,
        neuron=rng.choice(["lif", "lif", "alif", "cuba", "relu"], len(hidden)).tolist(),
        recurrence=rng.choice(["full", "full", "self", "none"], len(hidden)).tolist(),
        ticks=int(rng.integers(1, 4)),
        precision=str(rng.choice(["float32", "bfloat16", "int8"])),
    )


def population(task: ne.Task, settings: ne.Network, seed: int = 0, low_rank: bool = False) -> dict:
    """Parameters of some candidates that fire and act, with a leading axis."""
    rng, params = np.random.default_rng([seed, 2]), {}
    defaults = {f"layer{i}.{k}": value for i, layer in enumerate(layers(settings)) for k, value in layer.params.items()}

    def normal(*shape):
        return np.float32(rng.normal(size=(CANDIDATES, *shape)))

    for name, parameter in parameter_table(settings, task.inputs, task.outputs).items():
        shape = parameter.shape
        if name in defaults or name == "readout.tau":
            params[name] = np.float32(defaults.get(name, 2.0) * np.exp(normal(*shape) / 5))
        elif len(shape) == 1:
            params[name] = normal(*shape) / 4
        else:
            params[name] = normal(*shape) / np.float32(np.sqrt(shape[0]) * (2 if "recurrent" in name else 1))
            if low_rank:
                params[name] = LowRank(params[name], normal(shape[0], 2) / 8, normal(2, shape[1]) / 8)
    return params


def play(task: ne.Task, settings: ne.Network, params: dict, backend: str):
    """Each candidate's fitness and metrics."""
    shift, scale = np.linspace(-0.1, 0.1, task.inputs), np.linspace(1, 2, task.inputs)

    def one(params):
        return task.fitness(build(settings, params, shift, scale, backend=backend), jax.random.key(7))

    return jax.device_get(jax.jit(jax.vmap(one))(params))


def assert_same_episodes(task: ne.Task, settings: ne.Network, params: dict, backend: str = "events"):
    """Gives the results. Rounding may move a spike, and with it all that follows, so one candidate may differ."""
    assert task.why_stepwise(settings, backend) is None
    got, expected = play(task, settings, params, backend), play(task, settings, params, "xla")
    assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, expected)
    close = jax.tree.map(lambda a, b: np.isclose(a, b, 1e-3, 1e-3).reshape(len(a), -1).all(1), got, expected)
    assert np.all(jax.tree.leaves(close), 0).sum() >= len(got[0]) - 1, close
    assert np.isfinite(got[0]).all()
    return got


def _halving(p, state, current, dt):
    v = 0.5 * state["v"] + current
    s = ne.spike(v - p["threshold"])
    return {"v": jnp.where(s > 0, 0.0, v)}, s


HALVING = ne.Neuron(_halving, state={"v": 0.0}, params={"threshold": 1.0})


@dataclass(frozen=True)
class Walk:
    """Episodes in which no rounding depends on the back end: a noisy walk on whole numbers, which ends at a wall.

    Observations and weights are multiples of 1/8, so their sums are exact in any order. Voltages halve, so it does not
    matter which products are fused. Integer weights have any scale, since their contract fixes each rounding.
    """

    hidden: tuple[int, ...]
    recurrence: str | tuple[str, ...] = "full"
    precision: str = "float32"
    inputs: int = 5
    outputs: int = 3
    spikes_in: bool = False
    ticks: int = 2
    steps: int = 30
    episodes: int = 4
    rank: int = 0

    def task(self) -> ne.Task:
        def see(place):
            digits = (place * (2 * np.arange(self.inputs) + 3) + np.arange(self.inputs)) % 7
            return digits < 3 if self.spikes_in else (digits - 3) / 8

        def step(key, state, action):
            place, time = state[0] + action % 3 - jax.random.randint(key, (), 0, 3), state[1] + 1
            return (place, time), see(place), (place + action) / 4, (jnp.abs(place) > 4) | (time == 50)

        def reset(key):
            place = jax.random.randint(key, (), -2, 3)
            return (place, jnp.int32(0)), see(place)

        return ne.control(reset, step, actions=ne.Discrete(self.outputs), steps=self.steps)

    def params(self, settings: ne.Network) -> dict:
        rng, params = np.random.default_rng(0), {}

        def eighths(*shape):
            return np.float32(rng.integers(-4, 5, (CANDIDATES, *shape)) / 8)

        for name, parameter in parameter_table(settings, self.inputs, self.outputs).items():
            values = eighths(*parameter.shape)
            if name == "readout.tau":  # decays of 0 and 1
                values = np.where(values > 0, np.float32(1e30), np.float32(0))
            elif name.endswith(("threshold", "bias")):
                values = values + (1 if name.endswith("threshold") else 0.25)
            elif name == "layer0.input" and self.precision == "int8" and not self.spikes_in:
                values[:, 0, 0] = 127 / 8  # analog inputs meet the rounded weights as floats: this makes the grid 1/8
            elif values.ndim == 3 and self.rank:
                values = LowRank(values, eighths(parameter.shape[0], self.rank), eighths(self.rank, parameter.shape[1]))
            params[name] = values
        return params

    def play(self, backend: str):
        """For each candidate and episode, the return, steps, spikes and input events; and the inputs' moments."""
        task, options = self.task(), {name: getattr(self, name) for name in ("recurrence", "precision", "ticks")}
        settings = ne.Network(hidden=self.hidden, neuron=HALVING, **options)
        assert backend == "xla" or task.why_stepwise(settings, backend) is None

        def one(params):
            net = build(settings, params, np.zeros(self.inputs), np.full(self.inputs, 2.0), backend=backend)
            keys = jax.random.split(jax.random.key(7), self.episodes)
            returns, metrics = jax.vmap(task.score, (None, 0))(net, keys)
            activity = metrics["activity"]
            return (returns, activity.steps, activity.counts, activity.input_events), activity.inputs

        return jax.device_get(jax.jit(jax.vmap(one))(self.params(settings)))
