"""A network with its parameters, normalisation and decoding: all that is needed to run it without its task."""

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.data import as_examples
from neuroevo.model import backends
from neuroevo.model.batches import as_split, map_examples, respond
from neuroevo.model.decoding import Decoding, Discrete, flatten
from neuroevo.model.net import Net, NetState, build
from neuroevo.model.network import Network, layers, parameter_shapes


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A network built from named parameters in physical units.

    Args:
        network: the architecture.
        params: arrays named "layer0.input", "layer0.recurrent", "layer0.bias", "layer0.tau", ..., "readout.weight",
            "readout.bias", "readout.tau" and "readout.offset". Matrices are [pre, post] and required. Biases and the
            offset default to zero, and the others to the network's settings.
        shift: the network sees `(x - shift) * scale`.
        scale: see `shift`.
        decoding: what the readout means.
    """

    network: Network
    params: Mapping[str, Any]
    _: KW_ONLY
    shift: Any = 0.0
    scale: Any = 1.0
    decoding: Decoding = field(default_factory=Decoding)

    def __post_init__(self) -> None:
        for name in ("layer0.input", "readout.weight"):
            if np.ndim(self.params.get(name, 0)) != 2 or not np.size(self.params[name]):
                raise UsageError(f"a policy needs the matrix {name!r}, as [pre, post].")
        shapes = parameter_shapes(self.network, self.inputs, self.outputs)
        values: dict[str, Any] = {"readout.bias": 0.0, "readout.offset": 0.0, "readout.tau": self.network.readout_tau}
        for i, layer in enumerate(layers(self.network)):
            values |= {f"layer{i}.{name}": value for name, value in {"bias": 0.0, **layer.params}.items()}
        for name in self.params:
            check_choice("parameter", name, shapes)
        values |= self.params
        object.__setattr__(
            self, "params", {name: _fit(name, values.get(name), shape) for name, shape in shapes.items()}
        )
        for name in ("shift", "scale"):
            object.__setattr__(self, name, _fit(name, getattr(self, name), (self.inputs,)))
        actions, labels = self.decoding.actions, self.decoding.labels
        meant = actions.count if isinstance(actions, Discrete) else actions.size if actions else len(labels or ())
        if meant not in (0, self.outputs):
            raise UsageError(f"the decoding needs {meant} outputs, but readout.weight has {self.outputs} columns.")

    def __repr__(self) -> str:
        return f"Policy({self.inputs} inputs, hidden={self.network.hidden}, {self.outputs} outputs)"

    @property
    def inputs(self) -> int:
        return np.shape(self.params["layer0.input"])[0] // (2 if self.network.encoder == "delta" else 1)

    @property
    def outputs(self) -> int:
        return np.shape(self.params["readout.weight"])[1]

    @property
    def labels(self) -> tuple[Any, ...] | None:
        """A classifier's label for each output."""
        return self.decoding.labels

    def net(self, params: Mapping[str, Any] | None = None, *, backend: str = "auto") -> Net:
        """The net that a task sees. `params` replace some of the policy's own; `jax.grad` works through them."""
        backend = backends.choose(backend, self.network, self.inputs, self.outputs)
        return build(self.network, {**self.params, **(params or {})}, self.shift, self.scale, backend=backend)

    def reset(self, key: Array | None = None) -> NetState:
        return self._net.reset(key)

    def step(self, state: NetState, observation: Any) -> tuple[NetState, Array]:
        """The next state, and the action for this observation (or the readout, where the task has no actions)."""
        return _step(self._net, self.decoding, state, observation)

    def predict(self, x: Any) -> np.ndarray:
        """A label or value for each example in x: `[N, C]`, `[N, T, C]` or a list of `[T_i, C]`."""
        width, arrays = self.decoding.bin_width, isinstance(x, list | tuple | np.ndarray | Array)
        examples = as_examples((x, None) if arrays else x, "x", bin_width=width)
        if width and examples.bin_width not in (None, width):
            raise UsageError(f"the policy evolved on other bins. Read the file with bin_width={width!r}.")
        if examples.channels != self.inputs:
            raise UsageError(f"the policy takes {self.inputs} channels, but x has {examples.channels}.")
        outputs = np.asarray(_predict(self._net, self.decoding, self.inputs, as_split(examples)._replace(y=None)))
        return self.decoding.value(outputs) if self.labels is None else np.asarray(self.labels)[outputs.argmax(-1)]

    @functools.cached_property
    def _net(self) -> Net:
        backend = backends.choose("auto", self.network, self.inputs, self.outputs)
        with jax.ensure_compile_time_eval():  # the first use may be inside a user's jit, and this outlives it
            return self.net(backend=backend)


def _fit(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if value is None:
        raise UsageError(f"this network needs the parameter {name!r}, of shape {list(shape)}.")
    value = np.asarray(value, np.float32)
    if value.shape not in (shape, ()):
        raise UsageError(f"{name} must have shape {list(shape)} in this network, but has {list(value.shape)}.")
    return np.broadcast_to(value, shape).copy()


@functools.partial(jax.jit, static_argnums=1)
def _step(net: Net, decoding: Decoding, state: NetState, observation: Any) -> tuple[NetState, Array]:
    x, size = flatten(observation), net._shift.size
    if x.size != size:
        raise UsageError(
            f"the policy takes one observation of {size} numbers, but got {x.size}. Use jax.vmap for more."
        )
    state, readout = net.step(state, x)
    return state, decoding.act(readout)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _predict(net: Net, decoding: Decoding, channels: int, split: Any) -> Array:
    return jnp.asarray(map_examples(lambda example: respond(net, decoding, channels, example)[0], split))
