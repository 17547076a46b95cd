"""Checkpoints: all of a run's state, by name, with the one before kept."""

import contextlib
import dataclasses
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.engine.generation import Progress
from neuroevo.formats import files

NEWEST, PREVIOUS = "checkpoint.npz", "checkpoint.previous.npz"


@dataclass
class Ledger:
    """What a run keeps beside its arrays."""

    generation: int = 0
    seconds: float = 0.0
    evaluations: int = 0
    champion_generation: int | None = None
    validation_score: float | None = None  # the champion's
    best_validation: float | None = None
    logs: dict[str, int] = field(default_factory=dict)  # how many bytes of each log belong to this state


class Checkpoint(NamedTuple):
    ledger: Ledger
    progress: Progress
    champion: dict[str, np.ndarray]  # a policy's arrays; empty before the first validation


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return "state/" + jax.tree_util.keystr(path, simple=True, separator="/")


def save(folder: Path, checkpoint: Checkpoint) -> None:
    arrays = {
        _name(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(checkpoint.progress)
    }
    arrays |= {f"champion/{name}": value for name, value in checkpoint.champion.items()}
    content = files.archive("checkpoint", {"ledger": dataclasses.asdict(checkpoint.ledger)}, arrays)
    files.write(folder / NEWEST, content, keep_as=folder / PREVIOUS)


def load(folder: Path, like: Progress, *, repair: bool) -> Checkpoint | None:
    """The newest sound checkpoint, shaped `like` this. With `repair`, a damaged one is moved out of the way."""
    damaged: list[Path] = []
    for path in filter(Path.exists, (folder / NEWEST, folder / PREVIOUS)):
        try:
            meta, arrays = files.read_archive(path, "checkpoint")
        except files.NewerFormat:
            raise
        except UsageError:
            damaged.append(path)
            continue
        ledger = Ledger(**meta["ledger"])
        if damaged:
            warnings.warn(f"{damaged[0]} is damaged. Going back to generation {ledger.generation}.", stacklevel=1)
            if repair:  # or the next save would keep it in place of the sound one
                damaged[0].replace(folder / "checkpoint.damaged.npz")
        champion = {name.removeprefix("champion/"): x for name, x in arrays.items() if name.startswith("champion/")}
        return Checkpoint(ledger, _restore(path, arrays, like), champion)
    if damaged:
        raise UsageError(
            f"every checkpoint in {folder} is damaged. Restore one from a copy, or start anew with --init {folder}."
        )
    return None


def generation(folder: Path) -> int:
    """That of the newest sound checkpoint."""
    for name in (NEWEST, PREVIOUS):
        with contextlib.suppress(UsageError):
            return files.read_archive(folder / name, "checkpoint")[0]["ledger"]["generation"]
    return 0


def _restore(source: Path, arrays: dict[str, np.ndarray], like: Progress) -> Progress:
    def restore(path: Any, leaf: Any) -> Any:
        value: Any = arrays.get(_name(path))
        if value is not None and _is_key(leaf):
            value = jax.random.wrap_key_data(value)
        elif value is not None and value.dtype.kind == "V":  # NumPy stores bfloat16 as raw bytes
            value = value.view(leaf.dtype)
        if value is None or value.shape != leaf.shape or value.dtype != leaf.dtype:
            raise UsageError(
                f"{source} does not fit the run's settings: it has no {_name(path)} of shape {list(leaf.shape)}. "
                "Undo the changes to config.toml, the task or the strategy."
            )
        return value

    return jax.tree.map_with_path(restore, like)
