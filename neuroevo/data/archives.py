"""Reads .npz and .mat files, and finds the inputs, labels and splits among their named arrays."""

import contextlib
import dataclasses
import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.data.arrays import from_arrays, per_example
from neuroevo.data.examples import Examples, check_fits, numbers, try_apart, warn
from neuroevo.data.recipe import Layout, Recipe

# In order of preference.
ROLES = {
    "x": ("x", "data", "inputs", "input", "features", "images", "image", "samples", "signals", "spikes", "fea", "arr0"),
    "y": ("y", "labels", "label", "targets", "target", "classes", "class", "outputs", "output", "gnd", "arr1"),
    "lengths": ("lengths", "length", "lens", "len", "seqlengths", "seqlens", "seqlen", "sequencelengths"),
    "groups": ("groups", "group"),
}
SUBJECTS = ("subjects", "subject", "subjectids", "subjectid", "participants", "participant", "patients", "patient")
SPLITS = {"train": "training|train|tr", "validation": "validation|valid|val|dev", "test": "testing|test|te"}

MAT_COMPRESSED = (15).to_bytes(4)  # the type of a compressed variable, in one of the two byte orders
MAT_TRIAL = "import contextlib, sys, scipy.io\nwith contextlib.suppress(Exception): scipy.io.loadmat(sys.argv[1])"

Names = dict[str, str]  # the array that has each role
Arrays = dict[str, Any]  # one split's arrays by their roles, with the examples along the first axis
Loader = Callable[[Names, Recipe], tuple[Arrays, Recipe]]  # it adds to the recipe what it decided


def read_npz(path: Path, like: Recipe, split: str) -> Examples:
    def load(names: Names, like: Recipe) -> tuple[Arrays, Recipe]:
        for name in names.values():
            check_fits(sizes[name] / 3, str(path), f"the array {name}")  # it is held once, as it is stored
        return {role: _npz_array(file, name, path) for role, name in names.items()}, like

    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            assert file.zip is not None
            members = file.zip.infolist()
            # The index has no checksum, and damage to it must not hide an optional array.
            if file.zip.testzip() or any(b"PK\1\2" in member.comment + member.extra for member in members):
                raise ValueError("a checksum or the index is wrong")
            sizes = {member.filename.removesuffix(".npy"): member.file_size for member in members}
            return _read_splits(file.files, load, str(path), like, split)
    except (UsageError, Warning):
        raise
    except Exception as error:  # zipfile, three decompressors and NumPy's header parser each have their own
        raise UsageError(f"{path}: not an .npz file, or a damaged one ({error}).") from None


def _npz_array(file: Any, name: str, path: Path) -> np.ndarray:
    try:
        return np.asarray(file[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise UsageError(
            f"{path}: the array {name} holds pickled Python objects, which are never loaded. "
            "Save labels with y.astype(str), and unequal series as a padded x with an array named lengths."
        ) from None


def read_mat(path: Path, like: Recipe, split: str) -> Examples:
    with path.open("rb") as file:
        first_type = file.read(132)[128:]
    if first_type not in (b"", MAT_COMPRESSED, MAT_COMPRESSED[::-1]):  # only a compressed file has checksums
        try_apart(MAT_TRIAL, path, "a .mat file")
    try:
        with warnings.catch_warnings(action="ignore"):
            variables = _mat_variables(path)
    except UsageError:
        raise
    except NotImplementedError:
        raise UsageError(f"{path} is in MATLAB's format 7.3. Save it again with save(..., '-v7').") from None
    except Exception as error:  # SciPy answers damage with many kinds of error
        raise UsageError(f"{path}: not a .mat file, or a damaged one ({error}).") from None

    def load(names: Names, like: Recipe) -> tuple[Arrays, Recipe]:
        for name in names.values():
            if variables[name] is None:
                raise UsageError(
                    f"{path}: {name} is a string, a categorical array or another object that only MATLAB can read. "
                    f"Save cellstr({name}) or numbers in its place."
                )
        return _examples_first({role: variables[name] for role, name in names.items()}, str(path), like)

    return _read_splits(list(variables), load, str(path), like, split)


def _mat_variables(path: Path) -> dict[str, np.ndarray | None]:
    """With a struct's fields as variables too, and None for an object."""
    from scipy.io import loadmat, matlab, whosmat  # slow to import

    with contextlib.suppress(TypeError):  # SciPy cannot list a file that holds an object
        for name, shape, kind in whosmat(path):
            check_fits(math.prod(shape) * (1 if kind == "logical" else 4), str(path), f"the array {name}")
    loaded = {name: value for name, value in loadmat(path).items() if not name.startswith("__")}
    # MATLAB's own types tell logical arrays from numbers. For the rest they take more memory, and drop imaginary parts.
    doubtful = [name for name, value in loaded.items() if value.dtype.hasobject or value.dtype == np.uint8]
    typed = loadmat(path, variable_names=doubtful, mat_dtype=True)

    def plain(value: Any, typed: Any) -> np.ndarray | None:
        if value is None or isinstance(value, matlab.MatlabOpaque):
            return None
        if value.dtype == object:
            cells = [plain(*pair) for pair in zip(value.flat, typed.flat, strict=True)]
            return None if any(cell is None for cell in cells) else np.fromiter(cells, object).reshape(value.shape)
        dense = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        return dense.astype(bool, copy=False) if typed.dtype == bool else dense

    variables: dict[str, np.ndarray | None] = {}
    for name, value in loaded.items():
        if name == "None":  # SciPy gives every object this name, and keeps the last one
            with path.open("rb") as file:
                objects = [loadmat(data)[name] for found, data in matlab.varmats_from_mat(file) if found == name]
            variables |= dict.fromkeys(found[0][0].decode() for found in objects)
        elif value.dtype.names and value.size == 1 and not isinstance(value, matlab.MatlabOpaque):
            prefix = f"{name}." if len(loaded) > 1 else ""
            variables |= {prefix + key: plain(value[key].item(), typed[name][key].item()) for key in value.dtype.names}
        else:
            variables[name] = plain(value, typed.get(name, value))
    return variables


def _examples_first(arrays: Arrays, source: str, like: Recipe) -> tuple[Arrays, Recipe]:
    """MATLAB's toolboxes put the examples last, and a cell's channels first. The training file settles both."""
    x = arrays.pop("x")
    if x.dtype == object:
        x = [numbers(cell, source, "a cell of the inputs") for cell in x.ravel()]
        if like.layout is None and all(cell.ndim == 2 for cell in x):  # time is the axis whose size varies
            heights, widths = ({cell.shape[axis] for cell in x} for axis in (0, 1))
            turned = len(heights) == 1 and len(widths) > 1
            like = dataclasses.replace(like, layout="channels_first" if turned else "channels_last")
    else:
        y = arrays.get("y")
        counts = set() if y is None else {y.size} if y.size == max(y.shape) else {len(y), y.shape[-1]}
        if (len(x) in counts) != (x.shape[-1] in counts):
            like = dataclasses.replace(like, examples_last=x.shape[-1] in counts)
        x = np.moveaxis(x, -1, 0) if like.examples_last else x
    return {"x": x} | {role: _per_example(array, len(x), like) for role, array in arrays.items()}, like


def _per_example(array: np.ndarray, count: int, like: Recipe) -> np.ndarray:
    """A .mat file's labels, lengths or groups, with the examples first and the steps next."""
    if array.ndim > 1 and array.shape[-1] == count and (len(array) != count or like.examples_last):
        array = np.moveaxis(array, -1, 0)
    if array.dtype != object:
        return array
    if all(cell.size == 1 for cell in array.flat):
        return np.array([cell.item() for cell in array.flat], object)
    cells = (cell.T if like.layout == "channels_first" else cell for cell in array.flat)
    return np.fromiter((cell.reshape(-1, 1) if 1 in cell.shape else cell for cell in cells), object, array.size)


def _read_splits(stored: list[str], load: Loader, source: str, like: Recipe, split: str) -> Examples:
    """The examples of `split`, or of the only split that there is. The training set holds the others."""
    stored = [name for name in stored if _letters(name) not in map(_letters, like.ignore)]
    found = _assign(stored, like, source)
    used = {name for names in found.values() for name in names.values()}
    unused = [name for name in stored if name not in used]
    if not found or any("x" not in names or ("y" not in names and unused) for names in found.values()):
        raise UsageError(
            f"{source}: needs arrays named x and y, but has {', '.join(stored) or 'none'}. "
            "Other usual names will do, such as data and labels, or x_train, y_train, x_test and y_test."
        )
    if unused:
        warn(source, f"these arrays are not used: {', '.join(unused)}.")
    if split not in found and len(found) > 1:
        raise UsageError(f"{source}: there are arrays for {' and '.join(found)}, but none for {split}.")
    if split != "train" or len(found) == 1:
        return _read_split(load, found.get(split) or next(iter(found.values())), source, like)
    train = _read_split(load, found.pop("train"), source, like)
    like = dataclasses.replace(train.recipe, group=like.group)
    others = {name: _read_split(load, names, f"{source} ({names['x']})", like) for name, names in found.items()}
    return dataclasses.replace(train, held_out=others)


def _assign(names: list[str], like: Recipe, source: str) -> dict[str, Names]:
    """For each split that has any, its arrays. `like.label` and `like.group` may name other arrays for those roles."""
    roles = ROLES | {"groups": ROLES["groups"] + (() if "all" in like.keep else SUBJECTS)}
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


def _read_split(load: Loader, names: Names, source: str, like: Recipe) -> Examples:
    arrays, like = load(names, like)
    x = arrays["x"]
    if isinstance(x, np.ndarray):
        like = dataclasses.replace(like, layout=like.layout or _usual_layout(x, names["x"], source))
    examples = from_arrays(x, arrays.get("y"), source, like, arrays.get("lengths"))
    count = len(examples)
    if (groups := per_example(arrays.get("groups"), count, source, "the array of groups")) is not None:
        if groups.size != count:
            raise UsageError(f"{source}: {names['groups']} must have one entry an example, but is {groups.shape}.")
        groups = groups.ravel()
    settled = {name: getattr(like, name) for name in ("label", "ignore", "keep", "examples_last")}
    recipe = dataclasses.replace(examples.recipe, **settled)
    return dataclasses.replace(examples, groups=groups, recipe=recipe)


def _usual_layout(x: np.ndarray, name: str, source: str) -> Layout | None:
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
