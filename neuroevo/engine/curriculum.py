"""A curriculum: when the level of a task rises. `problems/levels.py` hands that level to the task."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from neuroevo.base.errors import UsageError, warn
from neuroevo.engine.experiment import Curriculum, Options
from neuroevo.problems.levels import FULL
from neuroevo.problems.task import Task, has_levels, require_levels

# Each setting, and the kind of curriculum that it belongs to.
SETTINGS: dict[str, Curriculum] = {
    "curriculum_generations": "schedule",
    "curriculum_score": "score",
    "curriculum_steps": "score",
}
STEPS = 10


class Stage(NamedTuple):
    """How far a curriculum has come."""

    rises: int = 0
    generation: int = 0  # after which the level last rose


def settle(task: Task, options: Options, given: Mapping[str, Any], *, fresh: bool) -> dict[str, Any]:
    """The settings of a run's curriculum, complete.

    Args:
        task: the run's.
        options: the settings of all layers.
        given: the user's own layers, without the task's tuning.
        fresh: whether the run starts from a new network, and not from a policy.
    """
    asked = [name for name in SETTINGS if name in given and getattr(options, name) is not None]
    if "curriculum" in given:
        kind = options.curriculum
    elif asked:
        kind = SETTINGS[asked[0]]
    elif fresh:
        kind = _suggested(task, options)
    else:  # at easy levels a policy could lose what it can do
        kind = None
    if kind or asked:
        require_levels(task, asked[0] if asked else "curriculum")
    for name in asked:
        if SETTINGS[name] != kind:
            warn(f"{name} is not used: it needs --curriculum {SETTINGS[name]}.")

    settled: dict[str, Any] = {"curriculum": kind, **dict.fromkeys(SETTINGS)}
    if kind == "schedule":
        settled["curriculum_generations"] = options.curriculum_generations or max(1, options.generations // 2)
    elif kind == "score":
        if options.curriculum_score is None:
            raise UsageError("a curriculum by score needs --curriculum-score: the validation score that ends a level.")
        settled |= {"curriculum_score": options.curriculum_score, "curriculum_steps": options.curriculum_steps or STEPS}
    return settled


def _suggested(task: Task, options: Options) -> Curriculum | None:
    if "curriculum" in (task.defaults or {}) or not has_levels(task):
        return options.curriculum
    return "schedule" if options.curriculum_score is None else "score"


def level(options: Options, stage: Stage) -> float | None:
    """None for a run without a curriculum."""
    rises = options.curriculum_generations or options.curriculum_steps
    return None if rises is None else FULL * stage.rises / rises


def stages(options: Options, first: Stage, generations: range) -> list[Stage]:
    """The stage in each of these generations, of which none but the last is validated."""
    found = [first]
    for generation in generations[:-1]:
        found.append(following(options, found[-1], generation, None))
    return found


def following(options: Options, stage: Stage, generation: int, score: float | None) -> Stage:
    """The stage after a generation. `score` is the validation score at its level, if it was validated."""
    passed = options.curriculum_score is None or (score is not None and score >= options.curriculum_score)
    now = level(options, stage)
    return Stage(stage.rises + 1, generation) if passed and now is not None and now < FULL else stage
