"""Finds the inputs, labels and splits among the named arrays of an .npz or .mat file."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.arrays import Blocks, from_arrays, from_blocks, per_example
from neuroevo.data.examples import Examples, warn
from neuroevo.data.recipe import Layout, Recipe

# In order of preference.
ROLES = {
    "x": ("x", "data", "inputs", "input", "features", "images", "image", "samples", "signals", "spikes", "fea", "arr0"),
    "y": ("y", "labels", "label", "targets", "target", "classes", "class", "outputs", "output", "gnd", "arr1"),
    "lengths": ("lengths", "length", "lens", "len", "seqlengths", "seqlens", "seqlen", "sequencelengths"),
    "groups": ("groups", "group"),
}
SPLITS = {"train": "training|train|tr", "validation": "validation|valid|val|dev", "test": "testing|test|te"}

Names = dict[str, str]  # the array that has each role


class Archive(Protocol):
    names: list[str]

    def whole(self, name: str, count: int | None) -> np.ndarray:
        """An array with an entry for each of `count` examples."""

    def inputs(self, name: str, labels: str | None) -> Blocks | list[np.ndarray]:
        """The array that holds x, or a list of its examples. `labels` names the array that holds y."""


def read_archive(archive: Archive, source: str, like: Recipe, split: str) -> Examples:
    """The examples of `split`, or of the only split that there is. The training set holds the others."""
    found = _assign(archive.names, like, source)
    used = {name for names in found.values() for name in names.values()}
    unused = [name for name in archive.names if name not in used]
    if not found or any("x" not in names or ("y" not in names and unused) for names in found.values()):
        raise UsageError(
            f"{source}: needs arrays named x and y, but has {', '.join(archive.names) or 'none'}. "
            "Other usual names will do, such as data and labels, or x_train, y_train, x_test and y_test."
        )
    if unused:
        warn(source, f"these arrays are not used: {', '.join(unused)}.")
    if split not in found and len(found) > 1:
        raise UsageError(f"{source}: there are arrays for {' and '.join(found)}, but none for {split}.")
    if split != "train" or len(found) == 1:
        return _read_split(archive, found.get(split) or next(iter(found.values())), source, like)
    train = _read_split(archive, found.pop("train"), source, like)
    like = dataclasses.replace(like, layout=train.recipe.layout, origin=train.recipe.origin)
    others = {name: _read_split(archive, names, f"{source} ({names['x']})", like) for name, names in found.items()}
    return dataclasses.replace(train, held_out=others)


def _assign(names: Iterable[str], like: Recipe, source: str) -> dict[str, Names]:
    """For each split that has any, its arrays. `like.label` and `like.group` may name other arrays for those roles."""
    names = list(names)
    roles = dict(ROLES)
    for role, given in (("y", like.label), ("groups", like.group)):
        if given is not None:
            roles[role] = (_letters(given),)
    found: dict[str, Names] = {}
    for split, words in SPLITS.items():
        # An array with no split in its name is for training, unless others say that they are.
        for affix in (f"(?:{words})(?:set)?", "") if split == "train" else (f"(?:{words})(?:set)?",):
            if "x" in found.get(split, ()):
                break
            for role, stems in roles.items():
                patterns = (f"{affix}{re.escape(stem)}|{re.escape(stem)}{affix}" for stem in stems)
                ordered = sorted(names, reverse=True)  # x before X
                matches = [name for pattern in patterns for name in ordered if re.fullmatch(pattern, _letters(name))]
                if matches:
                    found.setdefault(split, {}).setdefault(role, matches[0])
    found = {split: own for split, own in found.items() if "x" in own}
    # A held-out split without labels cannot be scored.
    found = {split: own for split, own in found.items() if "y" in own or split == "train" or len(found) == 1}
    for role, given in (("y", like.label), ("groups", like.group)):
        if given is not None and found and len(names) > 1 and not any(role in own for own in found.values()):
            raise UsageError(f"{source}: there is no array {given!r}, but only {', '.join(names)}.")
    return found


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _read_split(archive: Archive, names: Names, source: str, like: Recipe) -> Examples:
    x = archive.inputs(names["x"], names.get("y"))
    count = (x.shape or (0,))[0] if isinstance(x, Blocks) else len(x)
    y, lengths, groups = (
        archive.whole(names[role], count) if role in names else None for role in ("y", "lengths", "groups")
    )
    if isinstance(x, Blocks):
        like = dataclasses.replace(like, layout=like.layout or _usual_layout(x, names["x"], source))
        examples = from_blocks(x, y, source, like, lengths)
    else:
        examples = from_arrays(x, y, source, like, lengths)
    if (groups := per_example(groups, count, source, "the array of groups")) is not None:
        if groups.size != count:
            raise UsageError(f"{source}: {names['groups']} must have one entry an example, but is {groups.shape}.")
        groups = groups.ravel()
    recipe = dataclasses.replace(examples.recipe, label=like.label)
    return dataclasses.replace(examples, groups=groups, recipe=recipe)


def _usual_layout(x: Blocks, name: str, source: str) -> Layout | None:
    """Images are one step, and video has a step for each frame."""
    if len(x.shape) > 4 or (len(x.shape) == 4 and min(x.shape[1], x.shape[3]) > 4):
        return "frames"
    if len(x.shape) == 4:  # with colours on its first or its last axis
        return "flat"
    if len(x.shape) != 3 or not x.shape[1] == x.shape[2] >= 8 or x.dtype == bool:
        return None
    if "image" in name.casefold() or (x.dtype == np.uint8 and name not in ("x", "X")):
        return "flat"
    warn(source, f"{name} is read as {x.shape[1]} steps of {x.shape[2]} channels. For images, set layout to flat.")
    return "channels_last"
