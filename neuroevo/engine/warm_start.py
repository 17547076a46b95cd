"""The policy that a run starts from: reading it, and making the run's settings true of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base import settings
from neuroevo.base.errors import UsageError
from neuroevo.engine import for_chip
from neuroevo.formats.nir import from_nir
from neuroevo.formats.policy_file import load_policy
from neuroevo.model import matching
from neuroevo.model.network import CODE, NEURON_SETTINGS, Network, as_dict
from neuroevo.model.parameters import Role, table
from neuroevo.model.policy import Policy
from neuroevo.problems.task import Task


def read(init: object, network: Mapping[str, Any]) -> Policy | None:
    """`init` is a policy, or the path of one. `network` has what the user set: a file may lack its neuron or its dt."""
    if isinstance(init, Policy):
        return init
    path = settings.convert("init", init, Path, None)
    if path is None:
        return None
    if path.suffix.lower() == ".nir":
        return from_nir(path, dt=network.get("dt"))
    file, _, tool = path.name.rpartition(":")
    if file.lower().endswith(".nir") and not path.exists():
        return from_nir(path.with_name(file), dt=network.get("dt"), tool=tool)
    return load_policy(path, **{name: network.get(name) for name in CODE})


def network_settings(start: Policy) -> dict[str, Any]:
    """Its network's settings. Where all its neurons share another value, as by hand they may, that is the setting."""
    found, rows = as_dict(start.network), table(start.network, start.inputs, start.outputs).values()
    for name in NEURON_SETTINGS:
        named = [row for row in rows if row.layer is not None and row.part == name]
        values = {value for row in named for value in np.unique(start.params[row.name])}
        if len(values) == 1 and min(values) > 0 and values != {np.float32(row.default) for row in named}:
            found[name] = float(str(values.pop()))  # 0.1, and not float32's 0.100000001
    return found


def fit(start: Policy, task: Task, network: Network) -> Policy:
    """`start` as a policy of `network`. A setting that differs from the policy's own is applied, or refused."""
    if start.inputs != task.inputs or (start.outputs != task.outputs and not (start.labels and task.decoding.labels)):
        raise UsageError(
            f"the policy of --init has {start.inputs} inputs and {start.outputs} outputs, but the task has "
            f"{task.inputs} and {task.outputs}. Start from a policy of a task with the same sizes."
        )
    if network.tau_spread != start.network.tau_spread:
        raise UsageError(
            "network.tau_spread draws the time constants of a fresh network, but the policy of --init has its own. "
            f"Leave it out, or at {start.network.tau_spread:g}."
        )
    if network.input_scale != start.network.input_scale:
        raise UsageError("the policy of --init keeps the scale of its inputs. Leave network.input_scale out.")
    start = matching.translated(start, task.decoding)
    params = for_chip.converted(start, _with_settings(start, network), network)
    try:
        return Policy(network, params, shift=start.shift, scale=start.scale, decoding=task.decoding, seen=start.seen)
    except UsageError as error:
        raise UsageError(f"the policy of --init does not fit: {error} Leave the network's shape as it was.") from None


def _with_settings(start: Policy, network: Network) -> dict[str, np.ndarray]:
    old, params = start.network, {}
    before, after = (table(each, start.inputs, start.outputs) for each in (old, network))
    for name, values in start.params.items():
        row = after.get(name)
        if row is None and before[name].role in (Role.DELAY, Role.RULE):  # the user has turned it off
            continue
        if before[name].role is Role.RULE and old.plasticity != network.plasticity:  # a name may mean another thing
            continue
        if row is None:  # `Policy` will name it
            params[name] = values
        elif row.role in (Role.WEIGHT, Role.BIAS):
            params[name] = values * (
                network.readout_gain / old.readout_gain if row.layer is None else network.gain / old.gain
            )
        else:
            params[name] = values if row.default == before[name].default else _with_median(values, row.default)
    return params


def _with_median(values: np.ndarray, median: float) -> np.ndarray:
    """Scaled, so that the differences between neurons that have evolved are kept."""
    present = np.median(values)
    return values / present * median if present else np.full_like(values, median)
