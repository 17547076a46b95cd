"""From a readout to what a task means by it: an action, a label or a value."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import check_choice
from neuroevo.data import Recipe
from neuroevo.data.labels import Label
from neuroevo.kernels.cell import rounded
from neuroevo.model import space_coding
from neuroevo.model.actions import Continuous, Discrete, action_for
from neuroevo.model.observations import Layout, Leaf, Observation, arrange, flatten, layout
from neuroevo.model.spaces import Space

FAR = 2**13  # spreads from zero, beyond which float32 rounds a value by about a thousandth of the spread


@jax.tree_util.register_static
@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What a network's inputs and readout mean. It is stored with a policy, which then works without its task.

    Attributes:
        actions: what a control task takes.
        labels: a classifier's label for each output.
        balanced: whether a classifier was trained, and is scored, as if its classes were equally common.
        readout: how a sequence's readouts pool into one: mean, max or last. "steps" leaves them.
        offset: a regression's value is `offset + spread * readout`.
        spread: see `offset`.
        bin_width: the time that a step stands for, where the inputs were binned from events.
        observation: the names and shapes of a control task's observation. None if they are not known.
        spikes: whether the inputs are boolean. None if that is not known.
        recipe: how a data task's inputs were made from raw data.
        observation_space: a simulator's, if it has discrete entries or an origin. `observation` has the former one-hot.
        action_space: a simulator's, if its members are not just what `actions` gives. `actions` then has the same
            ones as one vector, with choices counted from 0, or is None if they are of mixed kinds.
    """

    actions: Continuous | Discrete | None = None
    labels: tuple[Label, ...] | None = None
    balanced: bool = False
    readout: str = "steps"
    offset: tuple[float, ...] = (0.0,)
    spread: tuple[float, ...] = (1.0,)
    bin_width: float | None = None
    observation: Layout | None = None
    spikes: bool | None = None
    recipe: Recipe | None = None
    observation_space: Space | None = None
    action_space: Space | None = None

    def __post_init__(self) -> None:
        check_choice("readout", self.readout, ("mean", "max", "last", "steps"))
        for name in ("labels", "offset", "spread"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        if self.observation is not None:
            leaves = (Leaf(tuple(map(str, name)), tuple(map(int, shape))) for name, shape in self.observation)
            object.__setattr__(self, "observation", tuple(leaves))

    @classmethod
    def for_control(cls, actions: Continuous | Discrete | None, observation: Observation) -> "Decoding":
        """`observation` is any one of the task's, as arrays or as `jax.ShapeDtypeStruct`s."""
        spikes = all(jnp.result_type(leaf) == np.bool_ for leaf in jax.tree.leaves(observation))
        return cls(actions=actions, observation=layout(observation), spikes=spikes)

    @classmethod
    def for_spaces(cls, observations: Space, actions: Space) -> "Decoding":
        """A simulator's."""
        example = observations.build(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.float32))
        encoded = jax.eval_shape(functools.partial(space_coding.encode, observations), example)
        needs_coding = observations.has_choices or observations.origins is not None
        return replace(
            cls.for_control(space_coding.flat_actions(actions), encoded),
            observation_space=observations if needs_coding else None,
            action_space=None if space_coding.is_plain(actions) else actions,
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Decoding":
        """The inverse of `dataclasses.asdict`."""
        fields = dict(stored)
        if actions := fields.get("actions"):
            fields["actions"] = (Discrete if "count" in actions else Continuous)(**actions)
        if fields.get("recipe") is not None:
            fields["recipe"] = Recipe.from_json(fields["recipe"])
        for name in ("observation_space", "action_space"):
            if fields.get(name) is not None:
                fields[name] = Space.from_json(fields[name])
        return cls(**fields)

    @functools.cached_property
    def origin(self) -> tuple[float, ...] | None:
        """What is taken off each input in float64, before the network's own `shift`."""
        if (space := self.observation_space) is not None and space.origins is not None:
            widths = [sum(leaf.counts) if leaf.kind == "discrete" else leaf.size for leaf in space.leaves]
            parts = (leaf.origin or (0.0,) * width for leaf, width in zip(space.leaves, widths, strict=True))
            return tuple(number for part in parts for number in part)
        return self.recipe.origin if self.recipe else None

    @property
    def window(self) -> int | None:
        """The steps of an example, if the examples were cut from recordings."""
        return self.recipe.window if self.recipe and self.readout != "steps" else None

    @functools.cached_property
    def needs_float64(self) -> bool:
        """Whether a regression's targets lie too far from zero for float32."""
        return bool(np.any(np.abs(self.offset) > FAR * np.abs(self.spread)))

    def flatten(self, observation: Observation) -> Array:
        """The network's input `[inputs]` for an observation, whose names and shapes are checked where known."""
        if self.observation_space is not None:
            observation = space_coding.encode(self.observation_space, observation)
        return self.cast(flatten(observation) if self.observation is None else arrange(observation, self.observation))

    def cast(self, x: Array) -> Array:
        """Inputs as the kind that the network evolved on, since spikes are treated otherwise than numbers."""
        if self.spikes is None or self.spikes == (x.dtype == bool):
            return x
        return x > 0 if self.spikes else x.astype(jnp.float32)

    def act(self, readout: Array, *, exact: bool = False) -> Array:
        """The action for a readout `[..., outputs]`, or its value where there are no actions.

        If `exact`, no rounding is left to the compiler, and exported C gives the same bits.
        """
        if self.action_space is not None:
            return space_coding.act(self.action_space, readout, exact)
        if self.actions is not None:
            return action_for(self.actions, readout, exact=exact)
        if exact:
            return np.asarray(self.offset, np.float32) + rounded(np.asarray(self.spread, np.float32) * readout)
        return self.value(readout)

    def value(self, readout: Array | np.ndarray) -> Any:
        """A readout in the units of a regression's targets, as the same kind of array."""
        dtype = np.float64 if self.needs_float64 and isinstance(readout, np.ndarray) else np.float32
        return np.asarray(self.offset, dtype) + np.asarray(self.spread, dtype) * readout

    def pool(self, readout: Array, length: Array) -> Array:
        """From `[T, O]`, zero from `length` on, to `[O]`."""
        if self.readout == "mean":
            return readout.sum(0) / length
        if self.readout == "max":
            return jnp.where(jnp.arange(len(readout))[:, None] < length, readout, -jnp.inf).max(0)
        if self.readout == "last":
            return readout[length - 1]
        return readout
