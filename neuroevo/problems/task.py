"""A task: a pure function of one network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError, check_choice, check_count
from neuroevo.base.settings import Origin
from neuroevo.data.seen import Seen
from neuroevo.model.batches import Split
from neuroevo.model.decoding import Decoding
from neuroevo.model.faults import draw_faults
from neuroevo.model.net import Activity, Net, Output
from neuroevo.model.network import Network
from neuroevo.model.policy import Policy
from neuroevo.problems import levels
from neuroevo.problems.defaults import Suggest, for_any

if TYPE_CHECKING:
    from neuroevo.problems.simulators.simulator import Simulator

SPLITS = ("train", "validation", "test")
Data = Any  # one split of a task's data: a pytree of arrays, or None for a task without data
Purpose = Literal["score", "resume", "start"]  # what a task is to do with a policy
ForPolicy = Callable[[Policy, Purpose], "Task"]


class DataSet(NamedTuple):
    """What `classification` and `regression` know of a task's examples, beside the arrays."""

    score: str  # its name: accuracy, balanced_accuracy or r2
    usual: bool  # whether it has the default loss, and calibrates
    seen: Seen  # by a policy that learns on this task
    clusters: Mapping[str, np.ndarray | None]  # in each split, a number that examples share which are not independent
    spent: Mapping[str, str]  # why a held-out split can give no honest score, if it cannot
    baselines: Callable[[], Mapping[str, float]]  # the test scores of the "constant" answer and of a "linear" model
    as_given: Callable[[], Data]  # the data in a form that depends on nothing but what the user gave
    fields: Mapping[str, Any]  # of the task as it was made, since the user may replace some
    for_policy: ForPolicy | None  # makes the task again for a policy. None if it was made so


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """What to evolve a network for.

    Args:
        fitness: `fitness(net, key)` gives a score, higher being better, or `(score, {"name": scalar})`.
            For a curriculum it takes one more argument, `level`, and so may `score` and `record`.
        inputs: the size of the network's input.
        outputs: the size of its readout.
        data: pytrees under "train", "validation" and "test". `fitness` and `score` get one as a third argument.
        score: like `fitness`; selects and tests the champion. With data it may give one score for each example.
        render: draws one state of an episode, as a uint8 image `[height, width, 3]`.
        defaults: tuned settings, under "network", "strategy", "generations" and the other names of a config file.
        gradient_defaults: likewise, and laid over `defaults` under the strategy `gradient`.
        input_names: a name for each input, for `ne.show`.
        output_names: likewise for each output.
        decoding: what the readout means; stored with the policy.
        record: `record(net, key)`, with data as above, gives one `Episode` for `ne.rollout` and TensorBoard.
            If it takes `limit`, TensorBoard asks for at most that many steps.
        calibrate: for a fitness that ignores the readout's level. `calibrate(net, train)` gives the factor and the
            offsets `[outputs]` that are folded into the readout of each policy taken from the search.
        why_stepwise: set by `ne.control`. `why_stepwise(network, backend)` gives None where each episode runs whole in
            one kernel, and else the reason why it runs step by step.
        simulator: set by `ne.simulator`. Its worker processes play the episodes, and `fitness` is not used.
    """

    fitness: Callable[..., Any]
    _: KW_ONLY
    inputs: int
    outputs: int
    data: Any = None
    score: Callable[..., Any] | None = None
    render: Callable[[Any], Any] | None = None
    defaults: Mapping[str, Any] | None = None
    gradient_defaults: Mapping[str, Any] | None = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    decoding: Decoding = field(default_factory=Decoding)
    record: Callable[..., Any] | None = None
    calibrate: Callable[..., Any] | None = None
    why_stepwise: Callable[[Network, str], str | None] | None = None
    simulator: "Simulator | None" = None
    _suggest: Suggest = field(default=for_any, repr=False)  # the settings that suit this kind of task
    _settled: Mapping[str, Any] = field(default_factory=dict, repr=False)  # what it chose for settings left at None
    _data_set: DataSet | None = field(default=None, repr=False)
    _passes_level: bool = field(default=False, repr=False)  # from the net to an environment that takes it
    _origin: Origin | None = field(default=None, init=False, repr=False)  # `dataclasses.replace` drops it

    def __repr__(self) -> str:
        return f"Task({f'{self._origin.name!r}, ' if self._origin else ''}inputs={self.inputs}, outputs={self.outputs})"

    def __post_init__(self) -> None:
        if not callable(self.fitness):
            raise UsageError("a Task's fitness must be a function of (net, key).")
        check_count("a Task's inputs", self.inputs, high=2**24)
        check_count("a Task's outputs", self.outputs, high=2**20)
        if isinstance(self.data, tuple | list) and len(self.data) == len(SPLITS):
            object.__setattr__(self, "data", dict(zip(SPLITS, self.data, strict=True)))
        if self.data is not None:
            if not isinstance(self.data, Mapping) or set(SPLITS) - set(self.data):
                raise UsageError("a Task's data must be a dict with the keys 'train', 'validation' and 'test'.")
            for name in self.data:
                check_choice("split", name, SPLITS)


def is_data_set(task: Task) -> bool:
    """Whether its data are examples as `classification` and `regression` lay them out, and not a user's own pytrees."""
    return task.data is not None and all(isinstance(split, Split) for split in task.data.values())


def data_set(task: Task) -> DataSet | None:
    """None unless the task has the very data that `classification` or `regression` gave it."""
    return task._data_set if task._data_set and task.data is task._data_set.fields["data"] else None


def seen_on(task: Task) -> Seen | None:
    """What a policy has seen that learns on this task."""
    return data.seen if (data := data_set(task)) else None


def has_levels(task: Task) -> bool:
    """Whether a curriculum can make the task easier."""
    return task._passes_level or levels.takes_level(task.fitness, 2 if task.data is None else 3)


def require_levels(task: Task, setting: str = "level") -> None:
    if not has_levels(task):
        raise UsageError(
            f"{setting} is given, but this task has no levels. A task written in JAX gets them when its reset, step or "
            "fitness takes one more argument, `level`, without a default value."
        )


class Episode(NamedTuple):
    """One recorded episode or example, cut to its length by `ne.rollout`."""

    length: Array
    spikes: tuple[Array, ...]  # for each layer, [T * ticks, N]
    voltage: tuple[Array, ...]
    states: Any = None  # the environment's, before each step
    observations: Any = None
    actions: Array | None = None
    rewards: Array | None = None


class Outcome(NamedTuple):
    score: Array
    metrics: dict[str, Array]
    activity: Activity | None


def judge(task: Task, net: Net, key: Array, data: Data, *, final: bool = False) -> Outcome:
    """Calls the task's fitness, or if `final` its score, and checks what comes back."""
    name, function = ("score", task.score) if final and task.score else ("fitness", task.fitness)
    net = draw_faults(net, key)  # a task that knows of episodes or examples draws again for each of them
    arguments = (net, key) if task.data is None else (net, key, data)
    result = levels.call(function, *arguments, level=net._level)
    score, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping):
        raise UsageError(f"{name} must return a score or (score, dict of metrics), but its second value is no dict.")
    metrics = dict(metrics)
    activity = metrics.pop("activity", None)
    if isinstance(activity, Output):
        activity = activity.activity
    if not isinstance(activity, Activity | None):
        raise UsageError("the 'activity' metric must be net(x).activity, or the .activity of a state from net.step.")
    per_example = name == "score" and task.data is not None
    score = number(f"the score from {name}", score, vector=per_example)
    return Outcome(score, {str(k): number(f"the metric {k!r}", v, per_example) for k, v in metrics.items()}, activity)


def same_structure(*trees: Any) -> bool:
    return len({jax.tree.structure(tree) for tree in trees}) == 1


def number(what: str, value: Any, vector: bool = False) -> Array:
    """`value` as a float32 scalar, or else as a vector where that is allowed."""
    if not jax.tree_util.treedef_is_leaf(jax.tree.structure(value)) or value is None or isinstance(value, str):
        raise UsageError(f"{what} must be a number, but is a {type(value).__name__}.")
    value = jnp.asarray(value, jnp.float32)
    if value.ndim > vector and value.size != 1:
        raise UsageError(f"{what} must be a scalar, but has shape {list(value.shape)}. Take its .sum() or .mean().")
    return value if value.ndim <= vector else value.reshape(())
