"""`neuroevo show`."""

from pathlib import Path
from typing import Any

from neuroevo.cli.eval import require_known
from neuroevo.reports import circuit, plots, terminal
from neuroevo.runs.stored import champion, retest


def show_command(
    dir: str,
    file: str,
    /,
    *,
    member: int | None = None,
    episodes: int = 128,
    seed: int | None = None,
    backend: str = "auto",
    matrices: bool = False,
    **given: Any,
) -> None:
    """Draws a run's champion into a .png, .svg or .pdf FILE. --task.NAME VALUE changes a setting of the task.

    Each neuron is marked by the validation score that is lost without it. DIR may also be a policy.npz, which has
    no task, so only its weights are drawn. Your own code for it is named as in --network.neuron FILE.

    Args:
        member: draw this member of its front or repertoire instead.
        episodes: on which each neuron's loss is measured. With 0 nothing is measured.
        seed: of the episodes (the run's).
        backend: auto, xla, pallas or events.
        matrices: draw the weights as matrices, also if the network is small enough for a graph.
    """
    require_known(show_command, given)
    plots.check_file("show", path := Path(file))
    if Path(dir).is_file():
        picture = circuit.show(champion(Path(dir), given["network"], member), matrices=matrices)
    else:
        run = retest(Path(dir), given, episodes=None, seed=seed, member=member)
        picture = circuit.show(
            run.policy, run.task, episodes=episodes, seed=run.seed, backend=backend, matrices=matrices
        )
    picture.save(path)
    terminal.say(f"wrote {terminal.printable(path)}")
