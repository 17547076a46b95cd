"""A trace's identity decides which machine code runs, so it must tell apart all that computes something else."""

import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.extend.random import define_prng_impl
from jax.interpreters import mlir
from run_helpers import ended, outcome, python

import neuroevo as ne
from neuroevo.base import cache, devices, hoisting, plugins, traces
from neuroevo.engine import programs, resolution
from neuroevo.runs import prepared

X = np.arange(4, dtype=np.float32).reshape(2, 2)


def identity(function, *arguments):
    return traces.identify(traces.live(jax.make_jaxpr(function)(*arguments)))


def test_only_equal_traces_have_one_digest():
    def of(factor=2.0, table=(1, 2), axis=0, swap=False, zero=0.0, inside=1, generator="threefry2x32", unused=1):
        def inner(carry, x):
            return carry, ne.spike(x * factor) + zero + jnp.asarray(np.array(table))[0]

        def function(a, b):
            _ = a * unused
            b = hoisting.per_example(lambda x, shared: x * inside + shared, b, a)
            b += jax.random.uniform(jax.random.key(0, impl=generator))
            return jax.lax.scan(inner, 0, (b - a if swap else a - b).sum(axis))[1]

        found = identity(function, X, X)
        assert not found.opaque
        return found.digest

    changes = {"factor": 3.0, "table": (1, 3), "axis": 1, "swap": True, "zero": -0.0, "inside": 2, "generator": "rbg"}
    assert len({of(), *(of(**{name: value}) for name, value in changes.items())}) == 1 + len(changes)
    assert of() == of(unused=2)


def own_primitive(factor):
    primitive = Primitive("sin")  # the name of one of JAX's
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: factor * x, multiple_results=False))
    return lambda x: primitive.bind(x)


def callback(factor):
    return lambda x: jax.pure_callback(lambda x: factor * np.asarray(x), X, x)


def own_generator(factor):
    def bits(key, width, shape):
        return jnp.full(shape, factor, np.uint32)

    parts = {"key_shape": (2,), "seed": lambda seed: jnp.zeros(2, np.uint32), "split": None, "fold_in": None}
    impl = define_prng_impl(**parts, random_bits=bits, name="threefry2x32", tag="fry")
    return lambda x: x * jax.random.bits(jax.random.key(0, impl=impl))


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """Runs a function on X as a new process would, with a cache."""
    monkeypatch.setattr(cache, "_current", cache.Cache(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)

    def run(function):
        with mock.patch.object(programs, "_known", []):
            return programs.Program(function, devices.mesh(devices.local()))(X)

    return run


@pytest.mark.parametrize("times", [own_primitive, callback, own_generator])
def test_code_that_no_trace_shows_is_not_taken_from_disk(times, on_disk, tmp_path):
    for factor in (2, 3):
        np.testing.assert_array_equal(on_disk(times(factor)), factor * X)
    assert not list(tmp_path.glob("program-*"))


def test_a_stored_program_is_neither_lowered_nor_compiled_and_a_useless_entry_is_passed_over(on_disk, tmp_path):
    def function(x):
        return {"sorted": jnp.sort(-x.ravel())}

    with mock.patch.object(cache, "_current", None):
        on_disk(function)  # JAX's own cache now has it, and what comes from there cannot be stored again
    on_disk(function)
    with mock.patch.object(jax.stages.Traced, "lower", side_effect=AssertionError("lowered")):
        assert on_disk(function)["sorted"].tolist() == [-3, -2, -1, 0]
    (entry,) = tmp_path.glob("program-*")
    cache.put(entry.name.partition(".")[0], b"no program")
    assert on_disk(function)["sorted"].tolist() == [-3, -2, -1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["control", "open_es", "gradient"])
def test_all_programs_of_a_default_run_can_be_found_by_their_trace(kind):
    x = np.random.default_rng(0).random((60, 12, 20)) < 0.2
    settings = {
        "task": ne.classification(train=(x, np.arange(60) % 2)),
        "strategy": ne.strategy(kind.replace("control", "open_es")),
    }
    settings |= {"task": ne.task("cartpole")} if kind == "control" else {}
    found = []

    def identify(program, signature):
        with traces.handing_over(lambda work: None):
            found.append(traces.identify(traces.live(program._version(signature).traced.jaxpr)).opaque)

    with mock.patch.object(programs.Program, "_find", identify):
        learner, scorer = prepared.trace(resolution.resolve(settings))
        learner.start_compiling()
        scorer.evaluator.start_compiling()
    assert found == [[]] * 4


@pytest.mark.slow
def test_a_run_from_the_cache_is_the_same_run_until_a_helper_is_edited(tmp_path):
    source = (
        plugins.builtin("tasks")["cartpole"].read_text().replace("\n\ndef reset", "from force import FORCE\ndef reset")
    )
    (tmp_path / "cartpole.py").write_text(source)

    def run(force, folder):
        (tmp_path / "force.py").write_text(f"FORCE = {force}")
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        command = "run", tmp_path / "cartpole.py", "--generations", 2, "--out", tmp_path / "run", "--quiet"
        command += "--task.steps", 30, "--network.hidden", 7, "--strategy.population", 8, "--test-episodes", 8
        with python("-m", "neuroevo", *map(str, command), NEUROEVO_CACHE=str(folder)) as child:
            assert ended(child)[0] == 0
        return outcome(tmp_path / "run"), len(list(folder.glob("program-*")))

    first, again, edited = (run(force, tmp_path / "cache") for force in (10.0, 10.0, 3.0))
    assert first == again and first[1] == 4
    assert edited[0] != first[0] and edited[1] == 6  # the generation and the score are new
