"""`neuroevo export`."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from neuroevo.base.errors import UsageError, check_choice, warn
from neuroevo.engine import evaluators
from neuroevo.engine.scoring import require_new_examples, rollout
from neuroevo.formats import c, nir, policy_file
from neuroevo.formats.c.selftest import Recording, joined
from neuroevo.formats.chip_arrays import to_chip
from neuroevo.model.faults import Faults
from neuroevo.model.policy import Policy
from neuroevo.model.precision import PRECISIONS
from neuroevo.problems import supervised
from neuroevo.problems.task import Task, data_set, is_data_set
from neuroevo.reports.console import number, under
from neuroevo.runs import config as configs
from neuroevo.runs import folder, stored

RUN_FILES = ("policy", "checkpoint", "init", "mask")

LONGEST_EPISODE = 1000  # steps of a self-test
DATA_STEPS = 100  # the fewest of a self-test: short examples and episodes follow one another


def export_command(
    dir: str,
    file: str,
    /,
    *,
    member: int | None = None,
    precision: str | None = None,
    readout: bool = True,
    dt: float | None = None,
    tool: str | None = None,
    self_test: bool = False,
    test_set: bool = False,
    board: bool = False,
    neuron: str | None = None,
    chip: str | None = None,
    plasticity: str | None = None,
) -> None:
    """Writes a run's champion or a policy.npz as FILE.c, as the NIR graph FILE.nir, or as a chip's arrays in FILE.npz.

    Args:
        member: write this member of the run's front or repertoire instead.
        precision: round the weights to int8, int7, ... int2 or bfloat16, and test the network before and after.
        readout: NIR: end in the last layer's spikes.
        dt: NIR: the time step in ms of the tool that will run it (the run's).
        tool: NIR: write it for norse, rockpool, sinabs, snntorch or spyx.
        self_test: C: also write a program that replays an episode, and compares each step with the policy's.
        test_set: C: also write the self-test, over every example of the test set.
        board: C: also write the self-test, and the files that run it on QEMU's Cortex-M3.
        neuron: C: your own neuron as file.py:name, for a policy.npz or if its file has moved.
        chip: your own chip, likewise.
        plasticity: your own rule, likewise.
    """
    place, target, suffix = Path(dir), Path(file), Path(file).suffix.lower()
    if suffix not in (".nir", ".c", ".npz"):
        raise UsageError(f"the file to write must end in .nir, .c or .npz, but is {file}.")
    given = {
        ".nir": {"--no-readout": not readout, "--dt": dt is not None, "--tool": tool is not None},
        ".c": {"--self-test": self_test, "--test-set": test_set, "--board": board, "--neuron": neuron is not None},
    }
    for kind, flags in given.items():
        for flag, used in flags.items():
            if used and kind != suffix:
                raise UsageError(f"{flag} is for a file that ends in {kind}. Leave it out.")
    if precision is not None:
        check_choice("--precision", precision, PRECISIONS)
    _check_target(place, target)

    own = {"neuron": neuron, "chip": chip, "plasticity": plasticity}
    code = {name: reference for name, reference in own.items() if reference}
    policy = stored.champion_as_scored(place, code, member)
    test = functools.cache(lambda: _stored_test(place, code, member))
    if precision is not None:
        policy = _rounded(policy, precision, test)
    if suffix == ".c":
        _write_c(policy, place, target, _test_set(test()) if test_set else None, self_test, board)
    elif suffix == ".nir":
        _write_nir(policy, target, readout, dt, tool)
    else:
        to_chip(policy, target)
        network = policy.network
        print(f"wrote {target}. It takes the {network.encoder} encoder's spikes, {network.ticks} ticks a step.")


def _check_target(place: Path, target: Path) -> None:
    """Refuses what it can before any code of the user's runs."""
    is_in_a_run = (target.parent / folder.CONFIG).is_file() and target.name.partition(".")[0].lower() in RUN_FILES
    if target.suffix.lower() == ".npz" and (is_in_a_run or target.resolve() == place.resolve()):
        raise UsageError(f"{target} would replace a policy or another file of a run. Choose another name.")
    if target.suffix.lower() == ".c":
        c.check_name(target)
    if not (place.is_file() and place.suffix.lower() == ".npz"):
        folder.require_run(place)
    if target.suffix.lower() == ".nir" and place.is_dir():
        network = folder.read_settings(place)["network"]
        on_chip, plastic = (network.get(name, "none") != "none" for name in ("chip", "plasticity"))
        nir.check_model(network.get("neuron", "lif"), on_chip=on_chip, plastic=plastic)


def _require_task(place: Path) -> None:
    if place.is_file():
        raise UsageError("a policy's file holds no task. Export the run's folder to test on that.")


def _stored_test(place: Path, code: dict[str, str], member: int | None) -> stored.Retest:
    _require_task(place)
    return stored.retest(place, {"task": {}, "network": code, "strategy": {}}, episodes=None, seed=None, member=member)


def _rounded(policy: Policy, precision: str, test: Callable[[], stored.Retest]) -> Policy:
    rounded = policy.rounded(precision)
    try:
        before, after = (test()._replace(policy=each).score("auto") for each in (policy, rounded))
    except UsageError as reason:
        warn(f"the rounded network is not tested, since {reason}")
    else:
        faults = under(Faults(**test().faults))
        print(f"test score before rounding: {number(before, before.stderr)} ({policy.network.precision}){faults}")
        print(f"test score after rounding:  {number(after, after.stderr)} ({precision}){faults}")
    return rounded


def _test_set(test: stored.Retest) -> Task:
    """The task, with the examples that count in a test of this policy."""
    if data_set(test.task) is None:
        raise UsageError("--test-set is for a classification or a regression. For this task, give --self-test.")
    task = supervised.adapted(test.task, test.policy, "score")
    require_new_examples(task, "test")
    return task


def _write_nir(policy: Policy, target: Path, readout: bool, dt: float | None, tool: str | None) -> None:
    graph = nir.to_nir(policy, target, readout=readout, dt=dt, tool=tool)
    step, ticks = 1000 * graph.metadata["dt"], policy.network.ticks
    holding = f", holding each input for {ticks}" if ticks > 1 else ""
    print(f"wrote {target}. Run it in steps of {step:g} ms{holding}.")
    if tool is None:
        print("Norse, Rockpool, Sinabs, snnTorch and Spyx each depart from NIR's equations. Name yours with --tool.")


def _write_c(policy: Policy, place: Path, target: Path, task: Task | None, self_test: bool, board: bool) -> None:
    spikes = policy_file.scaled_for_spikes(policy) if policy.decoding.spikes is None else policy.decoding.spikes
    recording = task or (_recording(place, policy, spikes) if self_test or board else None)
    size = c.to_c(policy, target, self_test=recording, board=board, spikes=spikes)
    print(f"wrote {', '.join(map(str, size.files))}")
    if size.flash is None:
        print(f"flash: {size.constants:,} bytes of constants, and the code, which takes arm-none-eabi-gcc to measure")
    else:
        print(f"flash: {size.flash:,} bytes on a Cortex-M3, with soft floats and {size.constants:,} of constants")
    print(f"RAM: {size.state:,} bytes of state, and {size.stack:,} of arrays on the stack")


def _recording(place: Path, policy: Policy, spikes: bool) -> Recording:
    """The self-test's inputs."""
    try:
        return _from_task(place, policy)
    except UsageError as reason:
        warn(f"the self-test runs on random inputs, since {reason}")
    rng, shape = np.random.default_rng(0), (DATA_STEPS, policy.inputs)
    if spikes:
        return rng.random(shape) * policy.scale**2 < 1
    deviation = 1 / np.where(policy.scale == 0, 1, policy.scale)
    return np.add(policy.decoding.origin or 0.0, policy.shift + deviation * rng.normal(size=shape))


def _from_task(place: Path, policy: Policy) -> Recording:
    _require_task(place)
    section = stored.config(place, {})["task"]
    if configs.made_in_python(section):
        raise UsageError("the task was built in Python. ne.to_c takes an episode of it.")
    task = stored.task(place, section)
    if is_data_set(task):
        split, steps = task.data["validation"], max(DATA_STEPS, 2 * (policy.window or 0))
        count = np.searchsorted(np.cumsum(split.lengths), steps) + 1
        x = joined(jax.tree.map(lambda array: array[:count], split), policy.inputs)
        return np.add(task.decoding.origin or 0.0, x[: max(LONGEST_EPISODE, steps)])
    with evaluators.for_task(task).kept_ready(task):
        return _episodes(policy, task)


def _episodes(policy: Policy, task: Task) -> Recording:
    """The observations of the first episodes, one after the other."""
    episodes, steps = [], 0
    for seed in range(DATA_STEPS):
        episode = rollout(policy, task, seed) if evaluators.has_episodes(task) else None
        if episode is None or episode.observations is None:
            raise UsageError("the task records no observations. ne.to_c takes inputs of your own.")
        episodes.append(episode.observations)
        steps += int(episode.length)
        if steps >= DATA_STEPS:
            break
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:LONGEST_EPISODE], *episodes)
