"""The Mosaic GPU kernels in whole programs, compiled in full for the card that TARGET names. See .ci/accelerators."""

import dataclasses

import jax
import launches
import mosaic
import pytest
import targets
from pallas_cases import Case, needs_triton

import neuroevo as ne
from neuroevo.bench import parity, workloads
from neuroevo.engine.resolution import resolve
from neuroevo.kernels.pallas.launch import EPISODE_NAME, NAME

MOSAIC = "pallas:kernel=mosaic"


@pytest.fixture(scope="module")
def devices():
    found = targets.devices(mosaic.TARGET)
    with mosaic.card():
        yield found


def test_a_generation_on_four_devices_launches_one_mosaic_kernel(devices):
    search = ne.strategy("open_es", population=256)
    compiled = targets.lower_generation(ne.task("swingup"), ne.Network(hidden=(32,)), search, devices).compile()
    text = compiled.as_text()
    assert launches.count(text, only="mosaic_gpu") == 1 and launches.count(text) < 250
    assert len(devices) == 4 and ("all-gather" in text or "all-reduce" in text)


def lower(devices, task, network, population=32, rank=0):
    return targets.lower_fitness(task, network, rank, devices[:1], population, MOSAIC)


@pytest.mark.parametrize(
    "name", ["bandit", "cartpole", "dock", "landing", "maze", "quadrotor", "recall", "randman", "yinyang"]
)
def test_a_default_run_of_a_built_in_task(devices, name):
    run = resolve({"task": name, "backend": "xla"})
    if run.network.plasticity is not None:  # which these kernels decline
        with pytest.raises(ne.UsageError, match="no plastic synapses"):
            lower(devices, run.task, run.network)
        run = resolve({"task": name, "backend": "xla", "network": {"plasticity": None}})
    found = mosaic.kernels_of(lower(devices, run.task, run.network))
    assert {each.name for each in found} == {EPISODE_NAME if run.task.why_stepwise else NAME}
    assert name != "quadrotor" or found[0].assembly.spilled_bytes == 0  # it carries the most from step to step


@pytest.mark.parametrize("name", list(parity.KINDS)[len(workloads.WORKLOADS) :])  # the first are compiled below
def test_no_parity_case_of_the_report_is_declined(devices, name):
    kind = parity.KINDS[name]
    shape = workloads.WORKLOADS[kind.workload]._replace(steps=parity.STEPS)
    network = dataclasses.replace(workloads.network(shape), **kind.network)
    text = lower(devices, kind.task(shape), network, rank=int(kind.strategy == "low_rank_es")).as_text()
    assert "mosaic_gpu" in text and (EPISODE_NAME in text) == name.startswith("episodes")


# The most instructions that a step may take on an H100: one and a half times those of a kernel written by hand.
MOST_INSTRUCTIONS = {("swingup", "float32"): 549, ("control-64", "float32"): 1165, ("control-256", "int8"): 3439}
MOST_INSTRUCTIONS |= {("swingup-64", "int8"): 400, ("spikes-700", "int8"): 1387}
PASSES = {("spikes-700", "int8"): 5}  # of the inner loop, which takes 128 inputs at a time


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", ["swingup", "swingup-64", *workloads.WORKLOADS])
def test_registers_spills_barriers_and_instructions(devices, name, precision, capsys):
    if name.startswith("swingup"):
        run = resolve({"task": "swingup", "backend": "xla", "network": {"hidden": 64} if "64" in name else {}})
        task, network, population = run.task, run.network, 256
    else:
        shape = workloads.WORKLOADS[name]
        task, network, population = workloads.task(shape), workloads.network(shape), shape.population
    (kernel,) = mosaic.kernels_of(lower(devices, task, dataclasses.replace(network, precision=precision), population))
    *inner, step = kernel.assembly.loops
    instructions = step.instructions + sum(loop.instructions for loop in inner) * (PASSES.get((name, precision), 1) - 1)
    most = MOST_INSTRUCTIONS.get((name, precision))
    with capsys.disabled():
        print(f"\n{name}, {precision}: {kernel}" + (f"\n  a step: {instructions}, at most {most}" if most else ""))
    assert kernel.assembly.spilled_bytes == 0
    assert most is None or instructions <= most
    assert step.barriers == 0 or kernel.name == NAME or network.hidden[0] > 64


def lower_layer(devices, case, backend):
    function, arguments = case.function(backend)
    with targets.on(devices[:1]) as put:
        return function.lower(*put(arguments))


def test_what_mosaic_declines_is_explained(devices):
    neuron = ne.Neuron(lambda p, state, current, dt: (state, jax.lax.digamma(current)), state={"v": 0.0})
    with pytest.raises(ne.UsageError, match=r"digamma.*backend='xla'"):
        lower_layer(devices, Case(neuron=neuron), MOSAIC)
    with pytest.raises(ne.UsageError, match=r"holds 1,024 neurons"):
        lower_layer(devices, Case(neurons=1100, recurrence="self"), MOSAIC)


@needs_triton
def test_triton_takes_what_mosaic_declines(devices):
    assert "triton" in lower_layer(devices, Case(neurons=1100, recurrence="self"), "pallas").as_text()
