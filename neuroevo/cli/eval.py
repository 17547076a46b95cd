"""`neuroevo eval`."""

import json as json_format
from collections.abc import Callable
from pathlib import Path
from typing import Any

from neuroevo.base.errors import check_number
from neuroevo.base.settings import SECTIONS
from neuroevo.cli import flags
from neuroevo.engine import scoring
from neuroevo.formats import files
from neuroevo.model.faults import Faults
from neuroevo.model.network import CODE
from neuroevo.reports import console
from neuroevo.reports import episodes as episode_files
from neuroevo.runs import config as configs
from neuroevo.runs import result
from neuroevo.runs.stored import retest


def eval_command(
    dir: str,
    /,
    *,
    member: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    mismatch: float | None = None,
    dead: float | None = None,
    backend: str = "auto",
    json: bool = False,
    raster: Path | None = None,
    video: Path | None = None,
    speed: float = 50.0,
    **given: Any,
) -> None:
    """Tests a run's champion. --task.NAME VALUE changes a setting of the task.

    A file that has moved is named again with --task FILE, --network.neuron FILE, --network.chip FILE or
    --network.plasticity FILE.

    Args:
        member: test this member of its front or repertoire instead.
        episodes: how many (as in the run's own test).
        seed: of the episodes (the run's).
        mismatch: multiply every weight and neuron parameter by exp(this * a normal number) (as in the run).
        dead: the share of hidden neurons that never fire (as in the run).
        backend: auto, xla, pallas or events.
        json: print JSON.
        raster: draw the spikes of one episode or example into this .png, .svg or .pdf file.
        video: draw that episode into this .gif or .mp4 file.
        speed: the steps that the video plays in a second.
    """
    check_number("--speed", speed, low=0.1, high=10**4)
    require_known(eval_command, given)
    test = retest(Path(dir), given, episodes=episodes, seed=seed, member=member)
    test.faults.update({name: x for name, x in (("mismatch", mismatch), ("dead", dead)) if x is not None})
    faults = Faults(**test.faults)
    episode_files.check(raster, video, test.task)
    score, unit = test.score(backend), "episodes" if test.task.data is None else "examples"
    if json:
        print(json_format.dumps(result.of_test(score) | test.faults | {"changed": test.changed}))
    else:
        print(console.test(result.of_test(score), f"over {score.count} {unit}{console.under(faults)}"))
    if raster or video:
        episode = scoring.recorded(test.policy, test.task, test.seed, backend, limit=episode_files.STEPS, faults=faults)
        if raster:
            files.write(raster, episode_files.draw_raster(episode, test.policy.network.dt, raster.suffix))
        if video:
            files.write(video, episode_files.draw_video(test.task, episode, speed, video.suffix))


def require_known(command: Callable[..., None], given: dict[str, Any]) -> None:
    """Beside its arguments, a `command` on a stored run takes the task's settings, and code that has moved."""
    others = [name for name in given if name not in SECTIONS]
    others += [f"network.{name}" for name in given["network"] if name not in CODE]
    others += [configs.flag("strategy", name) for name in given["strategy"]]
    if others:
        raise flags.unknown_flag(others[0], [*flags.flags_of(command), "task.NAME"])
