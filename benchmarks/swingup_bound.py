"""How much return is left on swing-up: trajectory optimisation from the starts of a run's own test episodes.

    python benchmarks/swingup_bound.py RUN [--episodes 512]

For each start, Adam optimises the first HORIZON forces, from the champion's own and from several other guesses. An
episode that is still on the track by then is granted the full reward of 1 for every later step. No controller can do
better than the best forces, so this is an upper bound as far as the optimiser has found those.
"""

import argparse
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import neuroevo as ne
from neuroevo.base import plugins
from neuroevo.engine import scoring

HORIZON, ITERATIONS = 250, 400
SWITCHES = (15, 35, 60)  # a guess pushes fully one way for this many steps, and then as long the other way


def guesses() -> np.ndarray:
    time = np.arange(HORIZON)
    pushes = np.stack([np.select([time < n, time < 2 * n], [1.0, -1.0]) for n in SWITCHES])
    return np.concatenate([pushes, -pushes]).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--episodes", type=int, default=512)
    options = parser.parse_args()
    run = ne.load(options.run)
    settings = {name: run.config["task"][name] for name in ("hard", "steps")}
    task, module = ne.task("swingup", **settings), plugins.load(plugins.builtin("tasks")["swingup"], "task")
    with mock.patch.object(ne, "control", lambda reset, step, **_: step, create=True):
        step = module.swingup(**settings)

    test_key = jax.random.wrap_key_data(jnp.asarray(scoring.stream(run.config["seed"], scoring.STREAMS["test"])))
    keys = jax.vmap(functools.partial(jax.random.fold_in, test_key))(np.arange(options.episodes))
    played = jax.jit(jax.vmap(lambda key: task.record(run.policy.net(), key, limit=HORIZON)))(keys)
    tries = [jnp.nan_to_num(played.actions[..., 0]), *(np.tile(guess, (len(keys), 1)) for guess in guesses())]
    starts = jax.tree.map(lambda x: jnp.tile(x[:, 0], len(tries)), played.states)

    def play(forces):
        """A smooth objective, and the bound that these forces `[HORIZON, tries x episodes]` give."""

        def advance(state, force):
            state, _, reward, done = jax.vmap(step, (None, 0, 0))(None, state, force[:, None])
            return state, (reward, done, jnp.maximum(jnp.abs(state[0]) - 0.98 * module.TRACK, 0))

        rewards, ended, overshoot = jax.lax.scan(advance, starts, forces)[1]
        counted = jnp.cumsum(ended, 0) - ended == 0
        bound = jnp.where(counted, rewards, 0).sum(0) + ~ended.any(0) * (settings["steps"] - HORIZON)
        return (20 * overshoot - jnp.where(overshoot > 0, 0, rewards)).sum(), bound

    adam = optax.adam(optax.cosine_decay_schedule(0.2, ITERATIONS, 0.02))

    def improve(carry, _):
        forces, moments, best = carry
        gradient, bound = jax.grad(play, has_aux=True)(forces)
        gradient = jnp.nan_to_num(gradient / (jnp.linalg.norm(gradient, axis=0) + 1e-9))
        change, moments = adam.update(gradient, moments)
        return (jnp.clip(forces + change, -1, 1), moments, jnp.fmax(best, bound)), None

    forces = jnp.concatenate(tries).T
    first = forces, adam.init(forces), jnp.full(forces.shape[1], -jnp.inf)
    best = jax.lax.scan(improve, first, length=ITERATIONS)[0][2].reshape(len(tries), -1).max(0)
    champion = ne.evaluate(run.policy, task, episodes=options.episodes, seed=run.config["seed"])
    saved = (best > settings["steps"] / 2).mean()
    print(f"on {options.episodes} starts: the champion {champion:.1f}, the bound {best.mean():.1f}")
    print(f"the best forces found keep the cart on the track in {saved:.1%} of them")


if __name__ == "__main__":
    main()
