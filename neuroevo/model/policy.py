"""A network with its parameters, normalisation and decoding: all that is needed to run it without its task."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.data import Examples, Recipe, prepare_inputs
from neuroevo.data.labels import Label
from neuroevo.data.seen import Seen
from neuroevo.model import backends, fit, lowering, observations, parameters, precision, space_coding, windows
from neuroevo.model.batches import Split, as_split, map_examples, respond
from neuroevo.model.decoding import Decoding
from neuroevo.model.inputs import encoded_channels
from neuroevo.model.net import Net, build, differentiable, is_exact
from neuroevo.model.network import Network
from neuroevo.model.observations import Observation
from neuroevo.model.parameters import Map, Parameter, Role
from neuroevo.model.windows import State

Inputs = ArrayLike | Sequence[ArrayLike] | Examples  # or anything else that `prepare_inputs` reads


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A network built from named parameters in physical units.

    To change one, make a copy: `dataclasses.replace(policy, params=policy.params | {"layer0.bias": 0.0})`.

    Args:
        network: the architecture.
        params: arrays named "layer0.input", "layer0.recurrent", "layer0.bias", "layer0.tau", ..., "readout.weight",
            "readout.bias", "readout.tau" and "readout.offset". Matrices are [pre, post] and required. Biases and the
            offset default to zero, and the others to the network's settings. With `network.max_delay` there are
            "layer0.input_delay" and "layer0.delay", ..., in ticks, which default to zero. The policy holds its delays
            as rounded, and at an integer precision its weights too.
        shift: the network sees `(x - shift) * scale`.
        scale: see `shift`.
        decoding: what the inputs and the readout mean, such as `task.decoding`. Without it, `step` and `predict` give
            the bare readout.
        seen: fingerprints of the examples that it has learnt from, which a run sets. No test counts those.
    """

    network: Network
    params: Mapping[str, Any]
    _: KW_ONLY
    shift: Any = 0.0
    scale: Any = 1.0
    decoding: Decoding = field(default_factory=Decoding)
    seen: Seen | None = None

    def __post_init__(self) -> None:
        for name in ("layer0.input", "readout.weight"):
            if np.ndim(self.params.get(name, 0)) != 2 or not np.size(self.params[name]):
                raise UsageError(f"a policy needs the matrix {name!r}, as [pre, post].")
        table = parameters.table(self.network, self.inputs, self.outputs)
        weights = [name for name, row in table.items() if row.role is Role.WEIGHT]
        peaks = [name + precision.PEAK for name in weights if name + precision.PEAK in self.params]
        for name in self.params:
            check_choice("parameter", name, [*table, *peaks])
        values = {name: row.default for name, row in table.items() if row.role is not Role.WEIGHT} | dict(self.params)
        params = {name: _checked(row, _fit(name, values.get(name), row.shape)) for name, row in table.items()}
        for name in ("shift", "scale"):
            object.__setattr__(self, name, _fit(name, getattr(self, name), (self.inputs,)))
        if self.network.chip is not None:
            fit.check_sizes(self.network, self.inputs, self.outputs)
            params |= lowering.rounded(self.network, params, self.scale)
        elif precision.is_integer(self.network.precision):
            params |= {name: _fit(name, values[name], ()) for name in peaks}
            for name in weights:
                peak = params.get(name + precision.PEAK, 0.0)
                params[name] = precision.round_weights(params[name], self.network.precision, peak)
        object.__setattr__(self, "params", params)
        _check_decoding(self.decoding, self.inputs, self.outputs)

    def __repr__(self) -> str:
        return f"Policy({self.inputs} inputs, hidden={self.network.hidden}, {self.outputs} outputs)"

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and copy: without the net, which is built again when it is needed."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def inputs(self) -> int:
        return np.shape(self.params["layer0.input"])[0] // encoded_channels(self.network.encoder, 1)

    @property
    def outputs(self) -> int:
        return np.shape(self.params["readout.weight"])[1]

    @property
    def labels(self) -> tuple[Label, ...] | None:
        """A classifier's label for each output."""
        return self.decoding.labels

    @property
    def window(self) -> int | None:
        """The steps of an example, if it learnt from windows of recordings."""
        return self.decoding.window

    def rounded(self, precision: str) -> "Policy":
        """A copy whose weights have this precision, such as "int8"."""
        if self.network.chip is not None:
            raise UsageError("this policy's weights are rounded for its chip already. Leave out the precision.")
        return replace(self, network=replace(self.network, precision=precision))

    def net(self, params: Mapping[str, ArrayLike] | None = None, *, backend: str = "auto") -> Net:
        """The net that a task sees. `params` replace some of the policy's own; `jax.grad` works through them."""
        for name in params or ():
            check_choice("parameter", name, self.params)
        backend = backends.choose(backend, self.network)
        net = build(self.network, {**self.params, **(params or {})}, self.shift, self.scale, backend=backend)
        return net if params is None else differentiable(net)

    def reset(self, key: Array | None = None) -> State:
        """The state at rest, for `step`. `key` seeds the rate encoder."""
        return windows.reset(self._current_net(), self.decoding, self.outputs, key)

    def step(self, state: State, observation: Observation) -> tuple[State, Array]:
        """The next state, and the action for this observation (or the readout, where the task has no actions).

        A policy with a `window` starts anew after each one, and gives the answer to the last whole one. `state.ready`
        says that this step ended it.
        """
        decoding = self.decoding
        if decoding.origin is not None:  # what float32 cannot hold is computed on the host
            observation = _from_origin(observation, decoding)
        state, result = _step(self._net, decoding, state, observation)
        if decoding.needs_float64:
            return state, decoding.value(result if isinstance(result, jax.core.Tracer) else np.asarray(result))
        return state, result

    def predict(self, x: Inputs) -> np.ndarray:
        """Labels `[N]` or values `[N, O]` for x: `[N, C]`, `[N, T, C]`, a list of `[T_i, C]` or a DataFrame.

        With an answer for each step, they are `[N, T]` or `[N, T, O]`. The labels of sequences of several lengths are
        N arrays, each as long as its sequence.
        """
        outputs, lengths = self._outputs(x)
        if self.labels is None:
            return self.decoding.value(outputs)
        return self._unpadded(np.asarray(self.labels)[outputs.argmax(-1)], lengths)

    def predict_proba(self, x: Inputs) -> np.ndarray:
        """Like `predict`, with a last axis that has a probability for each of `labels`."""
        if self.labels is None:
            raise UsageError("predict_proba is for a classifier, and this policy has no classes. Use predict.")
        outputs, lengths = self._outputs(x)
        return self._unpadded(probabilities(outputs), lengths)

    def _outputs(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """The pooled readouts, and the examples' lengths."""
        examples = prepare_inputs(x, self.decoding.recipe or Recipe(bin_width=self.decoding.bin_width), self.inputs)
        outputs = _respond(self._current_net(), self.decoding, as_split(examples)._replace(y=None))
        return np.asarray(outputs), examples.lengths

    def _unpadded(self, answers: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if self.decoding.readout != "steps" or lengths.min() == answers.shape[1]:
            return answers
        return np.fromiter((row[:length] for row, length in zip(answers, lengths, strict=True)), object)

    @functools.cached_property
    def _net(self) -> Net:
        vars(self)["_built_from"] = self._content()
        backend = backends.choose("auto", self.network)
        with jax.ensure_compile_time_eval():  # the first use may be inside a user's jit, and this outlives it
            return self.net(backend=backend)

    def _current_net(self) -> Net:
        """`_net`, built anew if a user has written into the arrays. Checking is too slow for every step."""
        if vars(self).get("_built_from") != self._content():
            vars(self).pop("_net", None)
        return self._net

    def _content(self) -> list[int]:
        return [zlib.crc32(np.ascontiguousarray(x).data) for x in (*self.params.values(), self.shift, self.scale)]


@functools.partial(jax.jit, static_argnums=1)
def _step(net: Net, decoding: Decoding, state: State, observation: Observation) -> tuple[State, Array]:
    x = decoding.flatten(observation)
    _check_size(net._shift.size, x.size)
    state, readout = windows.step(net, decoding, state, x)
    return state, readout if decoding.needs_float64 else decoding.act(readout, exact=is_exact(net))


def probabilities(outputs: np.ndarray) -> np.ndarray:
    odds = np.exp(outputs - outputs.max(-1, keepdims=True), dtype=float)
    return odds / odds.sum(-1, keepdims=True)


def _check_size(size: int, given: int) -> None:
    if given != size:
        hint = " Use jax.vmap for more." * (given > size and given % size == 0)
        raise UsageError(f"the policy takes one observation of {size} numbers, but got {given}.{hint}")


def _from_origin(observation: Observation, decoding: Decoding) -> Observation:
    if decoding.observation_space is not None:
        return space_coding.from_origin(decoding.observation_space, observation)
    leaves, origin = jax.tree.leaves(observation), decoding.origin or ()
    for leaf in leaves:
        space_coding.require_float64(leaf)
    x = np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=float)
    _check_size(len(origin), x.size)
    return (x - origin).astype(np.float32)


@functools.partial(jax.jit, static_argnums=1)
def _respond(net: Net, decoding: Decoding, split: Split) -> Array:
    return map_examples(lambda example: respond(net, decoding, net._shift.size, example)[0], split)


def require_policy(given: object, function: str) -> None:
    """For a public `function`, which is easily handed the run in place of its policy."""
    if not isinstance(given, Policy):
        raise UsageError(f"{function} takes a policy, such as ne.load(folder).policy, not a {type(given).__name__}.")


def _check_decoding(decoding: Decoding, inputs: int, outputs: int) -> None:
    if not isinstance(decoding, Decoding):
        raise UsageError(f"a policy's decoding must be a task's or another policy's .decoding, not {decoding!r}.")
    sizes = [len(values) for values in (decoding.offset, decoding.spread) if len(values) != 1]
    if decoding.actions:
        sizes.append(decoding.actions.outputs)
    if decoding.labels:
        sizes.append(len(decoding.labels))
    for size in sizes:
        if size != outputs:
            raise UsageError(f"the decoding needs {size} outputs, but readout.weight has {outputs} columns.")
    if decoding.observation is not None and (size := observations.size(decoding.observation)) != inputs:
        raise UsageError(f"the decoding needs {size} inputs, but layer0.input has rows for {inputs}.")


def _checked(row: Parameter, values: np.ndarray) -> np.ndarray:
    """NaN passes: it comes from a search that has diverged, and should stay where it can be found."""
    if row.role is Role.TIME_CONSTANT and row.map is Map.POSITIVE and (values < 0).any():
        raise UsageError(f"{row.name} is a time constant in ms, and cannot be negative, but has {np.nanmin(values):g}.")
    if row.role is not Role.DELAY:
        return values
    ticks = np.round(values) + np.float32(0)  # adding zero turns -0.0 into 0.0
    if (outside := values[(ticks < 0) | (ticks > row.most)]).size:
        raise UsageError(f"{row.name} must be from 0 to network.max_delay = {row.most} ticks, but has {outside[0]:g}.")
    return ticks


def _fit(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    if value is None:
        raise UsageError(f"this network needs the parameter {name!r}, of shape {list(shape)}.")
    value = np.asarray(value, np.float32)
    if value.shape not in (shape, ()):
        raise UsageError(f"{name} must have shape {list(shape)} in this network, but has {list(value.shape)}.")
    return np.broadcast_to(value, shape).copy()
