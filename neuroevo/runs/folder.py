"""A run's folder: claiming it, and reading it back."""

import contextlib
import functools
import itertools
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from neuroevo.base import migrations
from neuroevo.base.errors import UsageError
from neuroevo.formats import files
from neuroevo.formats.policy_file import load_policy
from neuroevo.model.policy import Policy
from neuroevo.reports import console
from neuroevo.reports.logs import read_metrics
from neuroevo.reports.terminal import quoted
from neuroevo.runs import config as configs
from neuroevo.runs import fingerprints, members

CONFIG, POLICY, RESULT, METRICS = "config.toml", "policy.npz", "result.json", "metrics.jsonl"
LAST_POLICY, LAST_RESULT = "policy.previous.npz", "result.previous.json"  # of a finished run that went on
SEED = "seed-"  # and then its number: the folder of one of several seeds
SUMMARY = "summary.json"  # beside those folders
LOCK = ".lock"
SWEEP, RANKING = "sweep.json", "ranking.csv"  # beside the folders of a sweep's points
FAILURE = "failure.txt"  # in a run that failed in a sweep: the reason in one line, and then the traceback


class Busy(UsageError):
    """Another process is running in the folder."""


@dataclass(frozen=True)
class Run:
    """A stored run."""

    folder: Path
    policy: Policy  # the champion
    config: dict[str, Any]  # config.toml
    result: dict[str, Any] | None  # result.json, or a member's own figures; None until the run has finished

    @property
    def history(self) -> list[dict[str, Any]]:
        """metrics.jsonl: a dict for each generation."""
        return read_history(self.folder)

    @functools.cached_property
    def archive(self) -> members.Members | None:
        """The members of its front or repertoire, if it has one."""
        return members.Members(self.folder, self.policy) if (self.folder / members.ARCHIVE).exists() else None

    def __repr__(self) -> str:
        if self.result is None:
            return f"Run({shown(self.folder)!r}, unfinished)"
        score, generations = console.number(self.result["test_score"]), self.result["generations"]
        return f"Run({shown(self.folder)!r}, test_score={score}, generations={generations}, {self.policy!r})"

    def _repr_html_(self) -> str | None:
        from neuroevo.runs import compare  # which imports this module

        return None if "member" in (self.result or {}) else compare.displayed(self)


def shown(folder: Path) -> str:
    """From the working directory, if it lies below that."""
    return str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)


def load(
    folder: str | Path, *, neuron: Any = None, chip: Any = None, plasticity: Any = None, member: int | None = None
) -> Run:
    """Opens a run's folder. It never runs stored code, so pass your own `neuron`, `chip` or `plasticity` again.

    With `member`, its `policy` and `result` are that member's of its front or repertoire, and not the champion's.
    """
    folder = Path(folder).resolve()
    require_run(folder)
    if not (folder / POLICY).exists():
        raise UsageError(f"{folder} has no policy yet. Let the run go on: neuroevo resume {quoted(folder)}")
    champion = load_policy(folder / POLICY, neuron=neuron, chip=chip, plasticity=plasticity)
    policy, result = members.policy_of(folder, champion, member), read_result(folder)
    if result is not None and member is not None:
        result = members.Members(folder, champion)[member].result() | {"generations": result["generations"]}
    return Run(folder, policy, configs.read(folder / CONFIG), result)


def read_settings(folder: Path) -> dict[str, Any]:
    """config.toml in today's format. Its paths stay as they are written, and no code is loaded."""
    return migrations.config(configs.read(folder / CONFIG))


def read_result(folder: Path) -> dict[str, Any] | None:
    return files.read_json(folder / RESULT) if (folder / RESULT).exists() else None


def read_history(folder: Path) -> list[dict[str, Any]]:
    return read_metrics(folder / METRICS)


def has_progress(folder: Path) -> bool:
    """Whether the run has come beyond its first checkpoint, which follows its first generation."""
    return (folder / POLICY).exists() or (folder / RESULT).exists() or len(read_history(folder)) > 1


def reopen(folder: Path) -> None:
    """A run that goes on has no result. The one that it had is kept, with the policy that it was for."""
    if not (folder / RESULT).exists():
        return
    if (folder / POLICY).exists():
        files.write(folder / LAST_POLICY, (folder / POLICY).read_bytes())
    for path in (folder / members.ARCHIVE, folder / members.TABLE):
        if path.exists():
            files.write(path.with_suffix(f".previous{path.suffix}"), path.read_bytes())
    (folder / RESULT).replace(folder / LAST_RESULT)


def has_last_result(folder: Path) -> bool:
    """Whether the run was reopened, and its policy is still the one that its last result was for."""
    return (folder / LAST_POLICY).exists() and (folder / LAST_POLICY).read_bytes() == (folder / POLICY).read_bytes()


def remove_summary(folder: Path) -> None:
    """It is written again when all seeds have finished."""
    if (folder / SUMMARY).exists():
        if "test_scores" not in _own_json(folder / SUMMARY):
            raise UsageError(f"{folder / SUMMARY} is not neuroevo's, and would be replaced. Move it away.")
        (folder / SUMMARY).unlink()


def _own_json(path: Path) -> dict[str, Any]:
    """Empty unless neuroevo may have written it."""
    try:
        return files.read_json(path)
    except UsageError:
        return {}


def of_seed(folder: Path, seed: int) -> Path:
    return folder / f"{SEED}{seed}"


def seed_folders(folder: Path) -> list[Path]:
    """The runs that --seeds put in this folder, in the order of their seeds."""
    seeds = {path.parent: path.parent.name.removeprefix(SEED) for path in folder.glob(f"{SEED}*/{CONFIG}")}
    return sorted((place for place, seed in seeds.items() if seed.isdecimal()), key=lambda place: int(seeds[place]))


def read_failure(folder: Path) -> str | None:
    path = folder / FAILURE
    return path.read_text("utf-8", "replace").partition("\n")[0] if path.exists() else None


def runs_under(folder: Path) -> list[Path]:
    """The folder itself if it is a run, and else the runs at any depth below it, with numbers in their order."""
    seen: set[Path] = set()

    def search(parent: Path) -> Iterator[Path]:
        for child in sorted(parent.glob("[!.]*/"), key=lambda path: natural(path.name)):
            if child.resolve() in seen:  # a link may lead back
                continue
            seen.add(child.resolve())
            is_run = (child / CONFIG).is_file() and any((child / x).exists() for x in (METRICS, fingerprints.NAME))
            yield from [child] if is_run else search(child)

    return [folder] if (folder / CONFIG).is_file() else list(search(folder))


def natural(text: str) -> list[str | float]:
    """A key by which "a=16" sorts after "a=8"."""
    return [
        float(part) if i % 2 else part
        for i, part in enumerate(re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", text, flags=re.ASCII))
    ]


def require_run(folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder} is no run folder: it has no {CONFIG}. {_way_to_a_run(folder)}")


def require_resumable(folder: Path) -> None:
    """A resume rewrites config.toml, so that must not be one which the user wrote."""
    require_run(folder)
    if not any((folder / name).exists() for name in (fingerprints.NAME, METRICS, POLICY)):
        raise UsageError(f"no run has begun in {folder}. To start one: neuroevo run {quoted(folder / CONFIG)}")


def _way_to_a_run(path: Path) -> str:
    if (path / SWEEP).is_file():
        return "It holds a sweep: name one of its runs, as in DIR/POINT/seed-0."
    if seeds := seed_folders(path):
        return f"It holds several seeds: name one, such as {seeds[0]}."
    if logs := sorted(path.glob(f"*/{METRICS}")):
        return f"It holds runs: name one, such as {logs[0].parent}."
    if path.is_file() and (path.parent / CONFIG).is_file():
        return f"It is a file of a run: name the folder, {path.parent}."
    return "Check the path."


def new_name(task: str) -> Path:
    """Makes a new folder under runs/."""
    stem = re.sub(r"[^\w-]+", "-", Path(task).name.replace(".py", "")).strip("-")[:60] + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
        if not folder.parent.is_dir():
            break
    raise UsageError("`runs` is a file, not a folder. Choose a place with --out.")


def require_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Choose a folder with --out.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"cannot write {folder}: {nearest} is no writable folder. Choose another --out.")
    if (folder / CONFIG).exists() or seed_folders(folder) or (folder / SWEEP).exists():
        raise UsageError(
            f"{folder} already holds a run. Choose another --out, or go on with it: neuroevo resume {quoted(folder)}"
        )
    # A start that was killed before it wrote config.toml has left a sources.json, which lists its other files.
    sources = _own_json(folder / fingerprints.NAME)
    ours = [fingerprints.NAME, *sources.get("copies", ())] if "working_directory" in sources else []
    for path in folder.glob("*"):
        has_our_kind_of_name = path.name.endswith((".npz", ".json", ".jsonl")) or "tfevents" in path.name
        is_in_the_way = path.name in (RANKING, FAILURE, members.TABLE) or (
            has_our_kind_of_name and not path.name.startswith(".")
        )
        if is_in_the_way and path.name not in ours:
            raise UsageError(f"{folder} already holds {path.name}, which a run could overwrite. Choose another --out.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system frees the lock when its process dies, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise Busy(f"another process is running in {folder}. Wait for it, or stop it first.") from None
    try:
        yield
    finally:
        lock.release()
