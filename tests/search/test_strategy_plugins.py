"""Strategies that users write: functions or a record in a file, and subclasses of evosax's algorithms."""

import functools
import math
import textwrap

import jax
import jax.numpy as jnp
import pytest
from evosax import algorithms
from strategy_helpers import GENOME, TINY, error, history, reaching, searcher

import neuroevo as ne

FUNCTIONS = """
    import jax
    import neuroevo as ne

    def init(key, genome):
        return genome

    def ask(key, state):
        keys = dict(zip(state, jax.random.split(key, len(state))))
        return {k: x[None] + 0.2 * jax.random.normal(keys[k], (16, *x.shape)) for k, x in state.items()}, state

    def tell(key, state, population, fitness):
        return jax.tree.map(lambda x: x[fitness.argmax()], population)
"""
SUBCLASS = """
    from evosax.algorithms import SimpleES

    class Greedy(SimpleES):
        def __init__(self, population_size, solution, learning_rate: float = 0.0, **others):
            super().__init__(population_size, solution, **others)
            self.reach = learning_rate

        def _tell(self, key, population, fitness, state, params):
            return state.replace(mean=state.mean + self.reach * (fitness @ population - state.mean))
"""


@pytest.fixture
def written(tmp_path):
    def write(*parts):
        (tmp_path / "mine.py").write_text("\n".join(map(textwrap.dedent, parts)))
        return tmp_path / "mine.py"

    return write


@pytest.mark.parametrize(
    ("parts", "given"),
    [
        ([FUNCTIONS], {}),
        ([FUNCTIONS, "best = ne.Strategy(init, ask, tell, lambda state: state)"], {}),
        ([FUNCTIONS, "def make(n=1): return ne.Strategy(init, ask, tell, lambda state: state)"], {"n": 2}),
        ([SUBCLASS], {"learning_rate": 1, "population": 16}),
    ],
    ids=["functions", "record", "factory", "subclass"],
)
def test_a_users_file(written, parts, given):
    assert error(searcher(ne.strategy(written(*parts), **given))[1]("sphere")) < 0.5


def test_a_users_file_evolves_a_network(written):
    _, info = history(ne.evolution(reaching(), TINY, str(written(FUNCTIONS)), backend="xla"), 15)
    assert info["fitness_max"][-1] > -0.01 > info["fitness_max"][0]


def test_mistakes_in_a_users_file(written):
    with pytest.raises(ne.UsageError, match=r"defines no tell\(key, state, population, fitness\)"):
        ne.strategy(written(FUNCTIONS, "del tell"))
    with pytest.raises(ne.UsageError, match=r"Define mean\(state\)"):
        ne.strategy(written(FUNCTIONS)).mean((GENOME, 0))


def test_a_subclass_in_python_may_override_the_public_methods():
    class Bounded(algorithms.HillClimbing):
        @functools.partial(jax.jit, static_argnames="self")
        def ask(self, key, state, params):
            population, state = super().ask(key, state, params)
            return jnp.minimum(population, 1), state

    trace = searcher(ne.strategy(Bounded, population=16))[1]("sphere")
    assert math.isclose(trace.centre.max(), 1) and error(trace) < 0.6
