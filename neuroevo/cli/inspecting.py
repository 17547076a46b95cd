"""`neuroevo eval`."""

import json as json_format
from pathlib import Path
from typing import Any

from neuroevo.base.settings import SECTIONS
from neuroevo.cli import flags
from neuroevo.reports import console
from neuroevo.runs import result
from neuroevo.runs.retesting import retest


def eval_command(
    dir: str,
    /,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    backend: str = "auto",
    json: bool = False,
    **given: Any,
) -> None:
    """Tests a run's champion. --task.NAME VALUE changes a setting of the task.

    A file that has moved is named again with --task FILE or --network.neuron FILE.

    Args:
        episodes: how many (as in the run's own test).
        seed: of the episodes (the run's).
        backend: auto, xla, pallas or events.
        json: print JSON.
    """
    others = [name for name in given if name not in SECTIONS]
    others += [f"{part}.{name}" for part in ("network", "strategy") for name in given[part] if name != "neuron"]
    if others:
        raise flags.unknown_flag(others[0], ["episodes", "seed", "backend", "json", "task.NAME"])
    score, unit, changed = retest(Path(dir), given, episodes=episodes, seed=seed, backend=backend)
    if json:
        print(json_format.dumps(result.of_test(score) | {"changed": changed}))
    else:
        print(console.test(result.of_test(score), f"over {score.count} {unit}"))
