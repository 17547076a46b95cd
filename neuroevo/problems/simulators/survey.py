"""A trial of the simulator with random actions, before any long work. It needs no JAX.

It shows mistakes in the simulator, and finds a way to play it in which an episode follows from its seed alone.
"""

import contextlib
import copy
import hashlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.model.spaces import Space
from neuroevo.problems.simulators.driver import Driver
from neuroevo.problems.simulators.messages import Source

Course = np.ndarray  # float64 [T + 1, size + 1]: an episode's observations, each with the reward that came with it

TRIAL_STEPS = 30  # the most of one episode
REPLAYED_STEPS, FEWEST_REPLAYS = 90, 3  # the first episode is played again until it has both
USUAL_LIMIT, LONGEST_LIMIT = 1000, 10_000  # steps of an episode: where none is stated, and how far an end is sought
ROUNDING = 1e-3  # of a channel's range: a used physics engine may add its forces up in another order

VARIES_BY_ITSELF = (
    "the simulator varies its episodes by a state of its own, such as a counter, and not by reset's seed. Candidates "
    "would be scored on one episode, or on whichever their worker is at. Let reset(seed=...) decide all that differs "
    "between episodes, as with super().reset(seed=seed) and self.np_random."
)


class Survey(NamedTuple):
    """What the trial found."""

    observations: Space
    actions: Space
    steps: int | None  # the simulator's own limit on an episode, if it has one
    renders: bool
    least: np.ndarray  # [size]: of each number of the observations seen
    most: np.ndarray
    source: dict[str, Any] | None  # the settings of `Source` with which episodes follow from their seed, if any do
    digest: str  # of all that a used simulator played


def survey(source: Source, heartbeat: memoryview) -> Survey:
    with contextlib.closing(Driver(source, heartbeat)) as driver:
        driver.env.action_space.seed(0)
        trial = _Trial(source, heartbeat, [driver.env.action_space.sample() for _ in range(TRIAL_STEPS)])
        replays, others = trial.replays(driver)
        limit = driver.limit or source.steps or trial.unstated_limit(driver)
        modes = (getattr(driver.env, "metadata", None) or {}).get("render_modes", ())
        renders = "rgb_array" in [*modes, getattr(driver.env, "render_mode", "")]
    with warnings.catch_warnings(action="ignore"):  # the first simulator has shown them
        way = trial.repeatable_way(replays)
    seen = np.concatenate([*replays, *others])
    least, most = np.fmin.reduce(seen)[:-1], np.fmax.reduce(seen)[:-1]
    digest = hashlib.sha256(seen.tobytes()).hexdigest()
    return Survey(driver.observations, driver.actions, limit, renders, least, most, way, digest)


class _Trial(NamedTuple):
    source: Source
    heartbeat: memoryview
    actions: Sequence[object]

    def course(self, driver: Driver, seed: int) -> Course:
        driver.reset(seed, min(driver.limit or TRIAL_STEPS, TRIAL_STEPS))
        rows = [np.append(driver.observations.numbers(driver.given), 0.0)]
        for _ in self._steps(driver):
            rows.append(np.append(driver.observations.numbers(driver.given), driver.last_reward))
        return np.array(rows)

    def _steps(self, driver: Driver) -> Iterator[None]:
        for action in itertools.takewhile(lambda _: driver.latest[-1], itertools.cycle(self.actions)):
            driver.step(copy.deepcopy(action))
            yield

    def replays(self, driver: Driver) -> tuple[list[Course], list[Course]]:
        """The episode of seed 0 again and again, and those of other seeds that were played in between."""
        replays, others = [self.course(driver, 0)], []
        for seed in range(1, 1 + max(FEWEST_REPLAYS, REPLAYED_STEPS // len(replays[0]))):
            replays.append(self.course(driver, 0))
            others.append(self.course(driver, seed))
        return replays, others

    def on_a_new_one(self, seed: int, resets_before: int = 0) -> Course:
        with contextlib.closing(Driver(self.source, self.heartbeat)) as driver:
            for _ in range(resets_before):
                driver.reset(seed, 1)
            return self.course(driver, seed)

    def repeatable_way(self, replays: Sequence[Course]) -> dict[str, bool] | None:
        first, new = replays[0], self.on_a_new_one(0)
        if _all_equal(replays):
            if _all_equal([first, new]):
                return {}
            raise UsageError(
                "each new simulator plays other episodes for the same seed, so each worker would have a world of its "
                "own. Draw that world in reset, from its seed, or give the simulator a fixed seed when it is made."
            )
        if _all_equal([first, new]) and not self._varies_by_itself(replays):
            return {"fresh": True}
        with contextlib.closing(Driver(self.source._replace(primed=True), self.heartbeat)) as driver:
            primed = self.replays(driver)[0]
        if _all_equal([*primed, self._replace(source=driver.source).on_a_new_one(0)]):
            return {"primed": True}
        return None

    def _varies_by_itself(self, replays: Sequence[Course]) -> bool:
        """Whether a used simulator is meant to play other episodes, so that new ones would lack that variety.

        If it is not, it only keeps traces of its last episode, and a new one for each episode is right.
        """
        first = replays[0]
        if any(not _is_close(self.on_a_new_one(0, resets), first) for resets in range(1, len(replays))[:8]):
            return True
        seed_matters = any(not _all_equal([first, self.on_a_new_one(seed)]) for seed in range(1, 9))
        return not seed_matters and not all(_is_close(replay, first) for replay in replays)

    def unstated_limit(self, driver: Driver) -> int | None:
        """The length of the simulator's episodes, if it ends them all at one that we would cut short."""
        lengths = set()
        for seed in range(2):
            try:
                driver.reset(seed, LONGEST_LIMIT)
                with warnings.catch_warnings(action="ignore"):
                    lengths.add(sum(1 for _ in self._steps(driver)))
            except Exception:
                if driver.length < USUAL_LIMIT:
                    raise
            if not driver.ended or driver.length <= USUAL_LIMIT:  # also if it was not made to go on so long
                return None
        return driver.length if len(lengths) == 1 else None


def _all_equal(courses: Sequence[Course]) -> bool:
    return all(np.array_equal(course, courses[0], equal_nan=True) for course in courses)


def _is_close(course: Course, other: Course) -> bool:
    allowed = ROUNDING * np.nan_to_num(np.ptp(other, axis=0))
    return course.shape == other.shape and np.allclose(course, other, rtol=0, atol=allowed, equal_nan=True)
