"""How much return is left on swing-up: trajectory optimisation from the starts of a run's own test episodes.

    python -m neuroevo.bench.scripts.swingup_bound RUN [--episodes 256]

For each start, iterative LQR with limits on the force (Tassa, Mansard and Todorov 2014) optimises the first HORIZON
forces, from the champion's own and from six other guesses. An episode that is still on the track by then is granted
the full reward of 1 for every later step, and one that is not is granted 1 for each step that it lasted. No controller
can beat the best forces, so this is an upper bound as far as the optimiser has found those.
"""

import argparse
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import neuroevo as ne
from neuroevo.base import plugins
from neuroevo.engine import scoring

HORIZON = 200
HEAT = 30  # iterations that every guess gets, before the best goes on alone
SWITCHES = (15, 35, 60)  # a guess pushes fully one way for this many steps, and then as long the other way
STEP_SIZES = np.array([1.0, 0.3, 0.1], np.float32)
WALL, STIFFNESS = 2.39, 1e4  # the optimiser sees the track's end, at 2.4, as a spring


def guesses() -> np.ndarray:
    time = np.arange(HORIZON)
    pushes = np.stack([np.select([time < n, time < 2 * n], [1.0, -1.0]) for n in SWITCHES])
    return np.concatenate([pushes, -pushes]).astype(np.float32)


def loss(state):
    x, _, angle, _ = state
    reward = (jnp.cos(angle) + 1) / 2 * jnp.cos(jnp.clip(x / 2.4, -1, 1) * jnp.pi / 2)
    return 1 - reward + STIFFNESS * jnp.maximum(jnp.abs(x) - WALL, 0) ** 2


def product(a, b):
    """`a @ b`, which XLA fuses at these sizes."""
    return (a[:, :, None] * b[None]).sum(1)


def optimise(step, start, forces, iterations: int, steps: int):
    """The forces that it ends with, their loss, and the best bound so far after each iteration."""

    def advance(state, force):
        whole = (*state, jnp.cos(state[2]), jnp.sin(state[2]))
        after, _, reward, done = step(None, whole, force[None])
        return jnp.stack(after[:4]), (reward, done)

    def play(states, forces, nudges, gains):
        def one(state, plan):
            planned, force, nudge, gain = plan
            force = jnp.clip(force + nudge + (gain * (state - planned)).sum(), -1, 1)
            after, outcome = advance(state, force)
            return after, (state, force, loss(after), *outcome)

        states, forces, losses, rewards, ended = jax.lax.scan(one, start, (states, forces, nudges, gains))[1]
        bound = jnp.where(ended.any(), jnp.argmax(ended) + 1, rewards.sum() + steps - HORIZON)
        return (states, forces, jnp.nan_to_num(losses.sum(), nan=jnp.inf)), bound

    def backward(states, forces, damping):
        def one(value, plan):
            (slope, curvature), (state, force) = value, plan
            after, linear = jax.linearize(lambda z: advance(z[:4], z[4])[0], jnp.append(state, force))
            jacobian = jax.vmap(linear, out_axes=1)(jnp.eye(5))
            slope += jax.grad(loss)(after)
            curvature += jnp.diag(jnp.maximum(jnp.diag(jax.hessian(loss)(after)), 0))
            q, qq = (jacobian * slope[:, None]).sum(0), product(jacobian.T, product(curvature, jacobian))
            wanted = force - q[4] / (qq[4, 4] + damping)
            nudge = jnp.clip(wanted, -1, 1) - force
            gain = jnp.where(jnp.abs(wanted) < 1, -qq[4, :4] / (qq[4, 4] + damping), 0)
            cross = jnp.outer(gain, qq[4, :4])
            slope = q[:4] + gain * (qq[4, 4] * nudge + q[4]) + qq[4, :4] * nudge
            return (slope, qq[:4, :4] + qq[4, 4] * jnp.outer(gain, gain) + cross + cross.T), (nudge, gain)

        return jax.lax.scan(one, (jnp.zeros(4), jnp.zeros((4, 4))), (states, forces), reverse=True)[1]

    def improve(carry, _):
        plan, damping, best = carry
        nudges, gains = backward(*plan[:2], damping)
        tries, bounds = jax.vmap(lambda size: play(*plan[:2], size * nudges, gains))(STEP_SIZES)
        which = jnp.argmin(tries[2])
        better = tries[2][which] < plan[2]
        plan = jax.tree.map(lambda new, old: jnp.where(better, new[which], old), tries, plan)
        damping = jnp.clip(damping * jnp.where(better, jnp.array([0.3, 1.0, 2.0])[which], 10.0), 1e-4, 1e6)
        best = jnp.fmax(best, jnp.nanmax(bounds))
        return (plan, damping, best), best

    nothing = jnp.zeros((HORIZON, 4))
    plan, bound = play(nothing, forces, nothing[:, 0], nothing)
    (plan, _, _), bounds = jax.lax.scan(improve, (plan, jnp.float32(0.3), bound), length=iterations)
    return plan[1], plan[2], bounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--iterations", type=int, default=200)
    options = parser.parse_args()
    run = ne.load(options.run)
    seed, settings = run.config["seed"], {name: run.config["task"][name] for name in ("hard", "steps")}
    task, module = ne.task("swingup", **settings), plugins.load(plugins.builtin("tasks")["swingup"], "task")
    with mock.patch.object(ne, "control", lambda reset, step, **_: step, create=True):
        step = module.swingup(**settings)

    test_key = jax.random.wrap_key_data(jnp.asarray(scoring.stream(seed, scoring.STREAMS["test"])))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(test_key, np.arange(options.episodes))
    played = jax.jit(jax.vmap(lambda key: task.record(run.policy.net(), key)))(keys)
    within = np.arange(settings["steps"]) < played.length[:, None]
    returns = np.where(within, played.rewards, 0).sum(1)
    starts = np.stack([x[:, 0] for x in played.states[:4]], 1)
    own = np.where(within, played.actions[..., 0], 0)[:, :HORIZON]

    @jax.jit
    @jax.vmap
    def bounds_of(start, own):
        tries = jnp.concatenate([own[None], guesses()])
        forces, losses, bounds = jax.vmap(lambda forces: optimise(step, start, forces, HEAT, settings["steps"]))(tries)
        final = optimise(step, start, forces[jnp.argmin(losses)], options.iterations, settings["steps"])[2]
        return jnp.maximum(final, bounds.max())

    chunks = [bounds_of(starts[i : i + 16], own[i : i + 16]) for i in range(0, len(starts), 16)]
    bounds = np.concatenate(chunks)  # [starts, iterations]
    last, halfway = bounds[:, -1], bounds[:, options.iterations // 2]
    print(f"on {len(starts)} test starts: the champion {returns.mean():.1f}, the bound {last.mean():.1f}")
    print(f"standard error of the bound {last.std() / len(last) ** 0.5:.1f}, ", end="")
    print(f"and of the gap {(last - returns).std() / len(last) ** 0.5:.1f}")
    print(f"the second half of the iterations added {(last - halfway).mean():.2f}")
    print(f"the best forces found keep the cart on the track in {(last > HORIZON).mean():.1%} of the starts")


if __name__ == "__main__":
    main()
