"""Whether a policy fits a task, and how the task must read it to score what `step` and `predict` give."""

import math
import warnings
from dataclasses import replace

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data import Recipe
from neuroevo.model import observations
from neuroevo.model.actions import Continuous, Discrete
from neuroevo.model.decoding import Decoding

BARE = Decoding()
MEND = "Use a task like the one that it evolved on."


def decoding_on(task: Decoding, own: Decoding) -> Decoding:
    """The decoding by which a task reads a policy: the policy's `own`, and the task's where that says nothing."""
    if task in (BARE, own):  # a free-form task reads the readout itself
        return task
    if own == BARE:
        return _without_decoding(task)
    for name in ("observation_space", "action_space"):
        if getattr(own, name) != getattr(task, name):
            raise UsageError(f"the policy evolved on another {name.replace('_', ' ')} than the task has. {MEND}")
    if _purpose(own) != _purpose(task):
        raise UsageError(f"the policy gives {_purpose(own)}, but the task needs {_purpose(task)}. {MEND}")
    if unknown := [label for label in task.labels or () if label not in (own.labels or ())]:
        raise UsageError(f"the policy knows the labels {own.labels}, but the task has {unknown[0]!r}. {MEND}")
    _check_bins(task, own)
    _check_columns(task, own)
    if own.observation is not None and task.observation is not None:
        observations.check(task.observation, own.observation)
    return replace(
        own,
        observation=task.observation if own.observation is None else own.observation,
        spikes=task.spikes if own.spikes is None else own.spikes,
        bin_width=task.bin_width,
        recipe=_with_own_fill(task, own),
    )


def _with_own_fill(task: Decoding, own: Decoding) -> Recipe | None:
    """The task's recipe, with the policy's means for missing values. They are counted from the task's origin."""
    if not (task.recipe and task.recipe.fill and own.recipe and own.recipe.fill):
        return task.recipe
    fill = np.add(own.recipe.fill, np.subtract(own.origin or 0.0, task.origin or 0.0))
    return replace(task.recipe, fill=tuple(fill.tolist()))


def shift_on(task: Decoding, own: Decoding, shift: np.ndarray) -> np.ndarray:
    """A policy's `shift`, for inputs that are counted from the task's origin."""
    if task.origin == own.origin:
        return shift
    return (shift + np.subtract(own.origin or 0.0, task.origin or 0.0)).astype(np.float32)


def warn_of_other_inputs(task: Decoding, own: Decoding) -> None:
    """For a run that starts from a policy. It takes the task's inputs by position, which may or may not be meant."""
    same_observation = None in (task.observation, own.observation) or task.observation == own.observation
    try:
        _check_bins(task, own)
        _check_columns(task, own)
    except UsageError as reason:
        warnings.warn(f"the starting policy's inputs change their meaning: {reason}", stacklevel=1)
    if not same_observation:
        warnings.warn(
            "the starting policy evolved on an observation with other names, shapes or order. "
            "It now reads the task's by position.",
            stacklevel=1,
        )


def _check_bins(task: Decoding, own: Decoding) -> None:
    if task.bin_width is None or own.bin_width is None:
        return
    if not math.isclose(task.bin_width, own.bin_width, rel_tol=1e-12):
        raise UsageError(
            f"the task has bins of {task.bin_width:g}, but the policy evolved on others. "
            f"Read the task's files with like=policy, or with bin_width={own.bin_width!r}."
        )


def _check_columns(task: Decoding, own: Decoding) -> None:
    if not (task.recipe and task.recipe.columns and own.recipe and own.recipe.columns):
        return
    for theirs, ours in zip(task.recipe.channel_names, own.recipe.channel_names, strict=True):
        if theirs != ours:
            found, wanted = (name if category is None else f"{name}={category}" for name, category in (theirs, ours))
            raise UsageError(
                f"the task has the column {found!r} where the policy has {wanted!r}. "
                "Give the table the policy's columns and categories in their order, or read it with like=policy."
            )


def _without_decoding(task: Decoding) -> Decoding:
    """A bare readout can pass for a continuous action or a value, and is scored as one. A choice is its largest."""
    if task.labels or isinstance(task.actions, Discrete):
        scored, decoding = "the largest output is scored as its choice", task
    else:
        scored = "that is what is scored, with no bounds and in no units"
        decoding = replace(task, actions=None, offset=BARE.offset, spread=BARE.spread)
    warnings.warn(
        f"this policy has no decoding, so step and predict give its bare readout, and {scored}. "
        "Build it with decoding=task.decoding, or change one with dataclasses.replace(policy, params=...).",
        stacklevel=1,
    )
    return decoding


def _purpose(decoding: Decoding) -> str:
    if isinstance(decoding.actions, Continuous):
        return f"{decoding.actions.size} continuous actions"
    if isinstance(decoding.actions, Discrete):
        return f"a choice among {decoding.actions.count} actions"
    unit = "step" if decoding.readout == "steps" else "example"
    return f"{'a label' if decoding.labels else 'values'} for each {unit}"
