"""Fronts and repertoires whose best answers are known, as ordinary tasks. docs/archives.md has the commands.

In `zdt1` and `sphere` the point that is searched for is the readout's bias, which is all that evolves. Its gain
makes one unit of a gene one unit of the point.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

import neuroevo as ne

TREASURES = np.float32([1, 2, 3, 5, 8, 16, 24, 50, 74, 124])
DEPTHS = np.float32([1, 2, 3, 4, 4, 4, 7, 7, 9, 10])
MOVES = np.float32([[-1, 0], [1, 0], [0, -1], [0, 1]])


def _of_a_point(function, size: int, **defaults) -> ne.Task:  # type: ignore[no-untyped-def]
    def fitness(net, key):  # type: ignore[no-untyped-def]
        return function(net.step(net.reset(), jnp.zeros(1))[1])

    network = {"hidden": 1, "ticks": 1, "readout_tau": 0.0, "evolve": ["readout.bias"], "readout_gain": 2.5}
    defaults |= {"network": network, "backend": "xla", "validation_episodes": 1, "test_episodes": 1}
    return ne.Task(fitness, inputs=1, outputs=size, defaults=defaults)


def zdt1() -> ne.Task:
    """Zitzler, Deb and Thiele's first problem, with 30 variables. Its best hypervolume is 0.8767."""

    def function(point: Array) -> tuple[Array, dict[str, Array]]:
        x = jnp.clip(0.5 + point, 0, 1)
        g = 1 + 9 * x[1:].mean()
        return -g, {"f1": x[0], "f2": g - jnp.sqrt(x[0] * g)}

    return _of_a_point(function, 30, objectives=["min:f1:1.1", "min:f2:1.1"])


def sphere() -> ne.Task:
    """Fontaine and Nikolaidis's sphere, with 100 variables and 5.4 million evaluations."""

    def function(x: Array) -> tuple[Array, dict[str, Array]]:
        folded = jnp.where(jnp.abs(x) > 5.12, 5.12 / x, x)
        return 100 * (1 - ((x - 2.048) ** 2).mean() / 7.168**2), {"a": folded[:50].sum(), "b": folded[50:].sum()}

    return _of_a_point(function, 100, descriptors=["a:-256:256:100", "b:-256:256:100"], generations=5_400_000 // 128)


def treasure() -> ne.Task:
    """Concave Deep Sea Treasure. Its best hypervolume is 1,155."""

    def reset(key: Array) -> tuple[Array, Array]:
        return jnp.zeros(2), jnp.zeros(2)

    def step(key: Array, place: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        new = jnp.clip(place + jnp.asarray(MOVES)[action], 0, 10)
        in_column = new[1] == np.arange(len(DEPTHS))
        new = jnp.where((in_column & (new[0] > DEPTHS)).any(), place, new)  # rock
        found = jnp.where(in_column & (new[0] == DEPTHS), TREASURES, 0).sum()
        return new, new, found, found > 0

    goals = {"objectives": ["score:0", "min:episode_length:25"]}
    return ne.control(reset, step, actions=ne.Discrete(4), steps=100, episodes=1, defaults=goals)
