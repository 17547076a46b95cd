"""Checkpoints: all of a run's state, by name, with the one before kept."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from neuroevo.base.errors import UsageError, warn
from neuroevo.engine.learner import LearnerState
from neuroevo.formats import files
from neuroevo.reports.terminal import quoted

NEWEST, PREVIOUS = "checkpoint.npz", "checkpoint.previous.npz"


@dataclass
class Counters:
    """What a run keeps beside its arrays."""

    generation: int = 0
    seconds: float = 0.0
    evaluations: int = 0
    champion_generation: int | None = None
    validation_score: float | None = None  # the champion's
    best_validation: float | None = None
    best_generation: int | None = None
    best_quiet: float | None = None  # the best validation under a strict firing target
    records: list[tuple[int, float]] = field(default_factory=list)  # each best validation so far, by its generation
    stage: tuple[int, int] = (0, 0)  # of the curriculum
    logs: dict[str, int] = field(default_factory=dict)  # how many bytes of each event file belong to this state


class Checkpoint(NamedTuple):
    counters: Counters
    state: LearnerState
    champion: dict[str, np.ndarray]  # a policy's arrays; empty before the first validation
    archive: dict[str, np.ndarray]  # likewise, those of a front or a repertoire


class Header(NamedTuple):
    """A checkpoint without its arrays."""

    counters: Counters
    settings: dict[str, Any]  # what its state was made with


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return "state/" + jax.tree_util.keystr(path, simple=True, separator="/")


def save(folder: Path, checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
    """`settings` are what the state was made with, for a resume to compare with its own."""
    arrays = {
        _name(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(checkpoint.state)
    }
    arrays |= {f"champion/{name}": value for name, value in checkpoint.champion.items()}
    arrays |= {f"archive/{name}": value for name, value in checkpoint.archive.items()}
    meta = {"ledger": dataclasses.asdict(checkpoint.counters), "settings": settings}
    content = files.archive("checkpoint", meta, arrays)
    files.write(folder / NEWEST, content, keep_as=folder / PREVIOUS)


def load(folder: Path, like: LearnerState, *, repair: bool) -> Checkpoint | None:
    """The newest sound checkpoint, shaped `like` this. With `repair`, a damaged one is moved out of the way."""
    found = _read_sound(folder)
    if found is None:
        if _has_any(folder):
            raise lost(folder)
        return None
    path, (counters, _), arrays = found
    newest = folder / NEWEST
    if path != newest and newest.exists():
        warn(f"{newest} is damaged. Going back to generation {counters.generation}.")
        if repair:  # or the next save would keep it in place of the sound one
            newest.replace(folder / "checkpoint.damaged.npz")
    champion, archive = (
        {name.removeprefix(part): x for name, x in arrays.items() if name.startswith(part)}
        for part in ("champion/", "archive/")
    )
    return Checkpoint(counters, _restore(path, arrays, like), champion, archive)


def peek(folder: Path, like: LearnerState | None = None) -> Header | None:
    """Of the newest sound checkpoint. With `like`, it is refused unless it holds a state of these shapes."""
    found = _read_sound(folder)
    if found is not None and like is not None:
        _restore(found[0], found[2], like)
    return None if found is None else found[1]


def lost(folder: Path) -> UsageError:
    """The error for a run that has made progress, and has no sound checkpoint of it."""
    fate = "damaged" if _has_any(folder) else "gone"
    return UsageError(
        f"every checkpoint in {folder} is {fate}, so the run cannot go on. Restore one from a copy, or start a new "
        f"run from its champion with --init {quoted(folder)}."
    )


def _has_any(folder: Path) -> bool:
    return (folder / NEWEST).exists() or (folder / PREVIOUS).exists()


def _read_sound(folder: Path) -> tuple[Path, Header, dict[str, np.ndarray]] | None:
    """The newest checkpoint that is not damaged."""
    for path in (folder / NEWEST, folder / PREVIOUS):
        try:
            meta, arrays = files.read_archive(path, "checkpoint")
        except files.NewerFormat:
            raise
        except UsageError:
            continue
        return path, Header(Counters(**meta["ledger"]), meta["settings"]), arrays
    return None


def _restore(source: Path, arrays: dict[str, np.ndarray], like: LearnerState) -> LearnerState:
    def restore(path: Any, leaf: Any) -> Any:
        value: Any = arrays.get(_name(path))
        if value is not None and _is_key(leaf):
            value = jax.random.wrap_key_data(value)
        elif value is not None and value.dtype.kind == "V":  # NumPy stores bfloat16 as raw bytes
            value = value.view(leaf.dtype)
        if value is None or value.shape != leaf.shape or value.dtype != leaf.dtype:
            raise UsageError(
                f"{source} does not fit the run's settings: it has no {_name(path)} of shape {list(leaf.shape)}. "
                "Undo the changes to config.toml, the task, its data or the strategy, or start a new run."
            )
        return value

    return jax.tree.map_with_path(restore, like)
