"""Estimators for scikit-learn. Each fit is a run on a data set that prints nothing and writes no folder."""

import numbers
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from neuroevo.base.errors import UsageError, check_choice, require, with_short_tracebacks

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from neuroevo.base.settings import describe
from neuroevo.data.recipe import Column
from neuroevo.data.splits import NO_TEST
from neuroevo.engine.experiment import Experiment, Options
from neuroevo.engine.readout import ReadoutFit
from neuroevo.model.policy import Policy
from neuroevo.problems import supervised
from neuroevo.problems.task import seen_on
from neuroevo.runs import prepared, stored
from neuroevo.runs.config import misplaced
from neuroevo.runs.loop import Caller, Loop

Inputs = np.ndarray | list[np.ndarray]  # [N, C], [N, T, C], or N series [T_i, C]
OF_THE_TASK = ("validation", "batch", "readout", "loss", "noise", "calibrate")


class _Spiking(BaseEstimator):
    def __init__(
        self,
        *,
        hidden: int | Sequence[int] | None = None,
        neuron: Any = None,
        precision: str | None = None,
        generations: int | None = None,
        strategy: str | None = None,
        settings: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        """What is None follows from the data, as in a default run.

        Args:
            hidden: the neurons of each layer.
            neuron: a built-in neuron's name, or your own.
            precision: of the weights, such as "int8".
            generations: how long to evolve.
            strategy: a strategy's name or file.
            settings: any others, as in `{"network.tau": 5, "task.noise": 0, "strategy.population": 64, "prune": 0.8}`.
            random_state: the run's seed.
        """
        self.hidden, self.neuron, self.precision, self.generations = hidden, neuron, precision, generations
        self.strategy, self.settings, self.random_state = strategy, settings, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _inputs(self, X: Any, *, reset: bool) -> Inputs:
        """The features of a series are its channels, so its steps are checked as the rows of one table."""
        is_list = isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1)
        kinds = [np.float64, np.float32, bool]  # a boolean series is spikes
        if is_list and len(X) and np.ndim(X[0]) == 2:
            return [validate_data(self, x, reset=reset and i == 0, dtype=kinds) for i, x in enumerate(X)]
        if getattr(X, "ndim", 2) == 3:
            X = np.asarray(X)
            return validate_data(self, X.reshape(-1, X.shape[2]), reset=reset, dtype=kinds).reshape(X.shape)
        return validate_data(self, X, reset=reset, dtype=kinds[:2], ensure_min_samples=2 if reset else 1)

    def _learn(self, x: Inputs, y: np.ndarray, *, classes: bool) -> Policy:
        """Rows are held out to choose the champion only where its readout can then be fitted to all rows."""
        check_consistent_length(x, y)
        of_task, layers = self._layers()
        for name in of_task:
            check_choice("setting of the task", name, [*OF_THE_TASK, *["class_weight"] * classes])

        def experiment(**changes: Any) -> Experiment:
            make = supervised.classification if classes else supervised.regression
            task = make(train=(x, y), test=NO_TEST, **of_task | changes)
            return stored.resolve_new({"task": task}, *layers)

        whole = experiment(validation=0)
        if not whole.options.fit_readout:
            return self._with_names(_champion(whole))
        policy = replace(_champion(experiment()), decoding=whole.task.decoding, seen=seen_on(whole.task))
        return self._with_names(
            ReadoutFit(whole.task, whole.network, whole.options.backend, whole.options.faults)(policy)
        )

    def _with_names(self, policy: Policy) -> Policy:
        """So that the policy and its C know a DataFrame's columns by name, as those of a run do."""
        columns = tuple(map(Column, getattr(self, "feature_names_in_", ())))
        if not columns or policy.decoding.recipe is None:
            return policy
        return replace(
            policy, decoding=replace(policy.decoding, recipe=replace(policy.decoding.recipe, columns=columns))
        )

    def _layers(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The arguments of the task, and the other settings."""
        seed = self.random_state
        seed = int(seed if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31))
        own = {f"network.{name}": getattr(self, name) for name in ("hidden", "neuron", "precision")}
        own |= {"generations": self.generations, "strategy.name": self.strategy, "seed": seed}
        if not isinstance(self.settings, Mapping | None):
            raise UsageError(f"settings must be a dict, such as {{'network.tau': 5}}, but is {self.settings!r}.")
        given = {name: x for name, x in own.items() if x is not None}
        if twice := sorted(given.keys() & (self.settings or {}).keys()):
            raise UsageError(f"settings has {twice[0]!r}, which an argument of the estimator sets. Use the argument.")
        if {"objectives", "descriptors"} & (self.settings or {}).keys():
            raise UsageError("an estimator has one network. For objectives or descriptors, call ne.evolve.")
        of_task, layers = {}, []
        for key, value in (given | dict(self.settings or {})).items():
            section, _, name = key.rpartition(".")
            if not section and name not in (known := [*describe(Options), "strategy", "member"]):
                raise misplaced("setting", name, known)
            if section == "task":
                of_task[name] = value
            else:
                layers.append({section: {name: value}} if section else {name: value})
        return of_task, layers


class SpikingClassifier(ClassifierMixin, _Spiking):
    """A spiking network that classifies the rows of a table, or series `[examples, steps, channels]`.

    Attributes:
        policy_: the network, for `ne.to_c`, `ne.to_nir` and `ne.save_policy`.
        classes_: the label of each column of `predict_proba`.
    """

    @with_short_tracebacks
    def fit(self, X: Any, y: Any) -> Self:
        """Evolves a network. X is a table, a 3-D array, or a list of series of any lengths."""
        x, y = self._inputs(X, reset=True), column_or_1d(_targets(self, y, None), warn=True)
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise UsageError("y has only one class. Classification needs two.")
        policy = self._learn(x, indices, classes=True)
        self.classes_ = classes
        self.policy_ = replace(policy, decoding=replace(policy.decoding, labels=tuple(classes.tolist())))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, as `[examples, classes]`."""
        check_is_fitted(self, "policy_")
        return self.policy_.predict_proba(self._inputs(X, reset=False))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each example."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


class SpikingRegressor(RegressorMixin, _Spiking):
    """A spiking network that predicts one or more values from a table's row, or from a series.

    Attributes:
        policy_: the network, for `ne.to_c`, `ne.to_nir` and `ne.save_policy`.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @with_short_tracebacks
    def fit(self, X: Any, y: Any) -> Self:
        """Evolves a network. X is a table, a 3-D array, or a list of series of any lengths."""
        x, y = self._inputs(X, reset=True), _targets(self, y, np.float64)
        self.policy_, self._target_shape = self._learn(x, y, classes=False), y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The values for each example, shaped as y was."""
        check_is_fitted(self, "policy_")
        return np.asarray(self.policy_.predict(self._inputs(X, reset=False)), float).reshape(-1, *self._target_shape)


def _targets(estimator: _Spiking, y: Any, dtype: Any) -> np.ndarray:
    if y is None:
        raise UsageError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return check_array(y, ensure_2d=False, dtype=dtype, input_name="y")


def _champion(experiment: Experiment) -> Policy:
    return Loop(prepared.compiled(prepared.checked(experiment), quiet=True), Caller(time.monotonic())).champion()
