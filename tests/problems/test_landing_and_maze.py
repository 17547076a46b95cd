import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuroevo.base import plugins

maze, landing = (plugins.load(plugins.builtin("tasks")[name], "task") for name in ("maze", "landing"))


def play(task, state, actions):
    """The last state, and the sums of the rewards and the metrics until the episode ends."""

    def step(state, row):
        state, _, reward, done, metrics = task.step(row[0], state, row[1])
        return state, (state, done, metrics | {"reward": reward})

    keys = jax.random.split(jax.random.key(0), len(actions))
    states, done, metrics = jax.lax.scan(step, state, (keys, jnp.asarray(actions, float)))[1]
    length = int(np.argmax(done)) + 1 if done.any() else len(done)
    return jax.tree.map(lambda x: x[length - 1], states), {name: float(x[:length].sum()) for name, x in metrics.items()}


def test_walls_block_and_the_way_around_them_leads_to_the_goal():
    start = jnp.float32(0), jnp.float32(-0.85), jnp.array(True)
    _, sums = play(maze, start, [[0, 1]] * 60)
    assert (sums["x"], sums["y"], sums["arrived"]) == pytest.approx((0, -0.55, 0), abs=1e-5)
    way = [[-1, 0]] * 6 + [[0, 1]] * 5 + [[1, 0]] * 12 + [[0, 1]] * 11 + [[0, 0.5]] + [[-1, 0]] * 25
    _, sums = play(maze, start, way)
    assert (sums["x"], sums["y"], sums["arrived"]) == pytest.approx((-0.5, 0.8, 1), abs=1e-5)


def test_a_drone_falls_as_a_stone_does_and_gains_nothing_by_flying_away():
    start = landing.reset(jax.random.key(1))[0]
    _, sums = play(landing, start, [[-0.8]] * 1500)
    fall = np.sqrt(2 * float(start.height) / (0.8 * 9.81))
    assert sums["landed"] == 1 and sums["time"] == pytest.approx(0.5 + fall, abs=0.12)
    assert sums["final_speed"] == pytest.approx(0.8 * 9.81 * fall, rel=0.05)
    assert sums["reward"] == pytest.approx(-sums["time"] - 10 * (sums["final_speed"] + sums["final_height"]), rel=1e-4)
    _, sums = play(landing, start, [[0.5]] * 1500)
    assert (
        sums["landed"] == 0 and sums["time"] == pytest.approx(30, abs=1e-3) and sums["final_height"] > start.height + 5
    )
