"""The rules that end a run."""

from neuroevo.engine.experiment import Options
from neuroevo.runs.snapshot import Snapshot


def rule(options: Options, snapshot: Snapshot, *, seconds: float, asked: bool) -> str | None:
    """The first rule that holds, by its name in result.json.

    Args:
        options: the run's.
        snapshot: after the latest generation.
        seconds: since this start or resume.
        asked: whether the callback has asked to stop.
    """
    generation, champion = snapshot.generation, snapshot.champion
    if champion and not champion.entry.sparse_enough:  # it only stands in, and can reach no target
        champion = None
    if champion and options.target is not None and champion.entry.value >= options.target:
        return "target"
    if generation >= options.generations:
        return "generations"
    if asked:
        return "callback"
    progressed = max(champion.best_generation if champion else generation, snapshot.stage.generation)
    stalled = options.patience and generation - progressed >= options.patience
    if stalled and options.validates(generation):
        return "patience"
    if options.minutes and generation and seconds >= 60 * options.minutes:
        return "minutes"
    return None
