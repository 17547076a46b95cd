"""What objectives and descriptors mean for a run's other settings."""

from typing import Any

from neuroevo.base import devices
from neuroevo.base.errors import UsageError
from neuroevo.engine.experiment import Options
from neuroevo.problems.task import Task
from neuroevo.search import front, repertoire
from neuroevo.search.strategy import Strategy, takes_columns

LONGER = {"objectives": front.SEARCHERS, "descriptors": 3}  # than a plain run, by default
VALIDATE_EVERY = 50
TESTED = 100_000  # episodes for all the members of a repertoire, as far as each gets at least `FEW_EPISODES`
FEW_EPISODES = 32
COPIES = 4  # of a repertoire, for each device: the search's before and after a generation, and the validated one
# A searcher of a repertoire must get far in its short life, and a decay would pull it back from the outer cells.
FAR = {"sigma": 0.4, "learning_rate": 0.3, "learning_rate_decay": 0.2, "weight_decay": 0.0}
# Settings that steer towards one network, each with the objective that takes its place.
REPLACED = {"firing_target": "firing_rate", "spike_cost": "firing_rate"}
REPLACED |= dict.fromkeys(("prune", "fan_in", "fan_out"), "synapses")


def suggested(task: Task, options: Options) -> dict[str, Any]:
    """For the run. Each validation scores many networks, so there are fewer, and in a repertoire shorter ones."""
    found: dict[str, Any] = {"validate_every": max(VALIDATE_EVERY, options.validate_every)}
    if options.descriptors and task.data is None:
        found["validation_episodes"] = FEW_EPISODES
        found["test_episodes"] = min(max(TESTED // options.goals.cells, FEW_EPISODES), options.test_episodes)
    return found


def horizon(options: Options) -> int:
    """The generations that one searcher has."""
    return max(1, options.generations // front.SEARCHERS) if options.objectives else repertoire.LIFE


def searching(strategy: Strategy, options: Options) -> Strategy:
    """The strategy as a search for the run's goals. One that asks for the columns is that already."""
    goals = options.goals
    if not goals or takes_columns(strategy):
        return strategy
    if goals.objectives:
        return front.for_front(strategy, len(goals.objectives))
    return repertoire.for_repertoire(strategy, goals.cells)


def require_memory(options: Options, parameters: int) -> None:
    if options.descriptors:
        subject = f"a repertoire of {options.goals.cells:,} cells, with {parameters:,} parameters in each,"
        each = 4 * COPIES * options.goals.cells * (parameters + 8)
        devices.require_memory(each, subject, "Give --descriptors fewer cells, or lower network.hidden.")


def refusal(name: str) -> UsageError:
    return UsageError(
        f"{name} steers towards one network, and so does not go with objectives or descriptors. "
        f"Leave it out, and make {REPLACED[name]} one of those."
    )
