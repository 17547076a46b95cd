"""What a user's callback is given in each generation."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.model.policy import Policy
from neuroevo.reports.logs import plain


class Report:
    """One generation of a run.

    Attributes:
        generation: its number, from 1.
        seed: the run's.
        metrics: its line of metrics.jsonl. It has a "validation_score" every `validate_every` generations.
    """

    def __init__(self, metrics: Mapping[str, Any], seed: int, current_policy: Callable[[], Policy]) -> None:
        self.generation: int = metrics["generation"]
        self.seed = seed
        self.metrics = dict(metrics)
        self._current_policy = current_policy
        self._logged: dict[str, float | None] = {}
        self._stop = False

    @property
    def policy(self) -> Policy:
        """The centre of the search. It is computed when asked for, which must be during the callback."""
        return self._current_policy()

    def log(self, name: str, value: float) -> None:
        """Adds a scalar to metrics.jsonl and TensorBoard, as "callback/NAME"."""
        number = value.item() if hasattr(value, "item") and np.size(value) == 1 else value
        if not isinstance(number, numbers.Real):
            raise UsageError(f"report.log takes a name and one number, but {name!r} is {value!r:.60}.")
        self._logged[f"callback/{name}"] = plain(float(number))

    def stop(self) -> None:
        """Ends the run after this generation, as does returning True. The champion is still tested."""
        self._stop = True


Callback = Callable[[Report], object]


def call(callback: Callback, report: Report) -> tuple[dict[str, float | None], bool]:
    """The scalars that the callback logged, and whether it asked to stop."""
    answer = callback(report)
    is_flag = getattr(answer, "dtype", type(answer)) == bool  # noqa: E721 (a dtype is no type)
    return report._logged, report._stop or (is_flag and bool(answer))
