"""Whether a policy fits a task, and how its inputs and outputs are matched with the task's by their names."""

import math
from dataclasses import replace

import numpy as np

from neuroevo.base.errors import UsageError, warn
from neuroevo.data.labels import listing
from neuroevo.model import observations
from neuroevo.model.actions import Continuous, Discrete
from neuroevo.model.decoding import Decoding
from neuroevo.model.inputs import encoded_channels
from neuroevo.model.parameters import Role, read_masks, table
from neuroevo.model.policy import Policy
from neuroevo.model.spaces import Space

BARE = Decoding()
MEND = "Use a task like the one that it evolved on."
BY_POSITION = (
    "To match them by position, give it the task's names: dataclasses.replace(policy, decoding=task.decoding)."
)
OTHER_UNIT = 10.0  # targets whose spread differs by this factor, or whose mean by this many spreads, have another unit


def decoding_on(task: Decoding, own: Decoding) -> Decoding:
    """The decoding by which a task reads a policy: the policy's `own`, and the task's where that says nothing.

    A data task reads every policy by its own decoding, so it has to be made for the policy by `supervised.adapted`.
    """
    if task in (BARE, own):  # a free-form task reads the readout itself
        return task
    if own == BARE:
        return _without_decoding(task)
    if _choices_seen(own) != _choices_seen(task):
        raise UsageError(f"the policy evolved on another observation space than the task has. {MEND}")
    if own.action_space != task.action_space:
        raise UsageError(f"the policy evolved on another action space than the task has. {MEND}")
    require_same_purpose(task, own)
    if task.recipe is not None:
        _check_data(task, own)
        if any(getattr(task, name) != getattr(own, name) for name in ("labels", "readout", "offset", "spread")):
            raise UsageError(f"the policy has other classes, units or pooling than the task. {MEND}")
        return task
    if own.observation is not None and task.observation is not None:
        observations.check(task.observation, own.observation)
    return replace(
        own,
        observation=task.observation if own.observation is None else own.observation,
        spikes=task.spikes if own.spikes is None else own.spikes,
    )


def _choices_seen(decoding: Decoding) -> Space | None:
    """Its observation space, if that has discrete entries. Origins are left out, since a policy keeps its own."""
    space = decoding.observation_space
    return space.counted_from(np.zeros(space.size)) if space and space.has_choices else None


def require_same_purpose(task: Decoding, own: Decoding) -> None:
    if _purpose(own) != _purpose(task):
        raise UsageError(f"the policy gives {_purpose(own)}, but the task needs {_purpose(task)}. {MEND}")


def shift_on(task: Decoding, own: Decoding, shift: np.ndarray) -> np.ndarray:
    """A policy's `shift`, for inputs that are counted from the task's origin."""
    if task.origin == own.origin:
        return shift
    return (shift + np.subtract(own.origin or 0.0, task.origin or 0.0)).astype(np.float32)


def _check_data(task: Decoding, own: Decoding) -> None:
    if task.bin_width and own.bin_width and not math.isclose(task.bin_width, own.bin_width, rel_tol=1e-12):
        raise UsageError(
            f"the task has bins of {task.bin_width:g}, but the policy evolved on others. "
            f"Read the task's files with like=policy, or with bin_width={own.bin_width!r}."
        )
    theirs, ours = (each.recipe.channel_names if each.recipe else [] for each in (task, own))
    if theirs and ours and theirs != ours:
        raise UsageError("the task has other columns than the policy, or another order. Read it with like=policy.")


def _without_decoding(task: Decoding) -> Decoding:
    """A bare readout can pass for a continuous action or a value, and is scored as one. A choice is its largest."""
    if task.labels or isinstance(task.actions, Discrete):
        scored, decoding = "the largest output is scored as its choice", task
    else:
        scored = "that is what is scored, with no bounds and in no units"
        decoding = replace(task, actions=None, offset=BARE.offset, spread=BARE.spread)
    warn(
        f"this policy has no decoding, so step and predict give its bare readout, and {scored}. "
        "Build it with decoding=task.decoding, or change one with dataclasses.replace(policy, params=...)."
    )
    return decoding


def _purpose(decoding: Decoding) -> str:
    if isinstance(decoding.actions, Continuous):
        return f"{decoding.actions.size} continuous actions"
    if isinstance(decoding.actions, Discrete):
        return f"a choice among {decoding.actions.count} actions"
    unit = "step" if decoding.readout == "steps" else "example"
    return f"{'a label' if decoding.labels else 'values'} for each {unit}"


def translated(policy: Policy, task: Decoding) -> Policy:
    """For a run that starts from it: the same network, with the task's order of inputs, classes and units."""
    own = policy.decoding
    _check_data(task, own)
    params, shift, scale = dict(policy.params), shift_on(task, own, policy.shift), policy.scale
    masks = read_masks(policy.network, policy.inputs, policy.outputs)

    def require_unmasked(name: str, what: str) -> None:
        if name in masks:
            raise UsageError(f"the policy of --init has a mask on {name}, so the task needs its {what}. {MEND}")

    if (order := _input_order(task, own)) is not None:
        require_unmasked("layer0.input", "inputs in their order")
        copies = encoded_channels(policy.network.encoder, 1)
        rows = (policy.inputs * np.arange(copies)[:, None] + order).ravel()
        params |= {name: params[name][rows] for name in ("layer0.input", "layer0.input_delay") if name in params}
        shift, scale = shift[order], scale[order]
    if task.labels and own.labels and task.labels != own.labels:
        require_unmasked("readout.weight", "classes")
        params |= _readout_for_classes(policy, task)
    elif task.recipe and own.recipe and not (task.labels or own.labels) and len(task.offset) == len(own.offset):
        params |= _readout_in_units(policy, task)
    return replace(policy, params=params, shift=shift, scale=scale, decoding=BARE)


def _input_order(task: Decoding, own: Decoding) -> np.ndarray | None:
    """For each of the task's inputs, the policy's that has its name. None if their order is the same."""
    if task.observation is None or own.observation is None or not any(leaf.name for leaf in task.observation):
        return None
    try:
        observations.check(own.observation, task.observation)
    except UsageError:
        theirs, ours = (observations.show(each.observation or ()) for each in (task, own))
        raise UsageError(f"the task observes {theirs}, but the policy of --init {ours}. {BY_POSITION}") from None
    order = observations.order(own.observation, task.observation)
    return None if order is None else np.array(order)


def _readout_for_classes(policy: Policy, task: Decoding) -> dict[str, np.ndarray]:
    """Each class keeps its output. A new one gets the mean of the others, so that at first it is never the answer."""
    old, new = policy.labels or (), task.labels or ()
    if fresh := [label for label in new if label not in old]:
        warn(f"the policy of --init does not know the classes {listing(fresh)}, and learns them.")
    kept = [i for i, label in enumerate(old) if label in new] or list(range(len(old)))
    places = [old.index(label) if label in old else -1 for label in new]
    rows = table(policy.network, policy.inputs, policy.outputs).values()
    readout = {row.name: policy.params[row.name] for row in rows if row.layer is None and row.shape[-1] == len(old)}
    return {name: np.append(x, x[..., kept].mean(-1, keepdims=True), -1)[..., places] for name, x in readout.items()}


def _readout_in_units(policy: Policy, task: Decoding) -> dict[str, np.ndarray]:
    """It predicts the same values as before. Only for a target in another unit, it predicts the same z-scores."""
    own = policy.decoding
    factor, gap = np.divide(own.spread, task.spread), np.subtract(own.offset, task.offset) / task.spread
    same_unit = (np.maximum(factor, 1 / factor) < OTHER_UNIT) & (np.abs(gap) < OTHER_UNIT * np.maximum(factor, 1))
    if not same_unit.all():
        message = "the targets are far from those of the policy of --init, so they are taken to be in another unit."
        warn(message)
    factor, gap = np.where(same_unit, factor, 1.0), np.where(same_unit, gap, 0.0)
    rows = table(policy.network, policy.inputs, policy.outputs).values()
    scaled = [row.name for row in rows if row.layer is None and row.role not in (Role.TIME_CONSTANT, Role.RULE)]
    readout = {name: policy.params[name] * factor for name in scaled}
    return readout | {"readout.offset": readout["readout.offset"] + gap}
