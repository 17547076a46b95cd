"""policy.npz. Loading one never runs stored code."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError
from neuroevo.data.seen import Seen
from neuroevo.formats import files
from neuroevo.kernels.neurons import MODELS, Neuron
from neuroevo.kernels.rules import RULES, Rule
from neuroevo.model.chip import Chip
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import CHIPS, Network, as_dict
from neuroevo.model.parameters import read_masks
from neuroevo.model.policy import Policy, require_policy

Neurons = str | Neuron | Sequence[str | Neuron]  # as `Network.neuron` takes them

OWN = "<own>"  # stands for a user's neuron, chip or rule
# The archive's entries that are not parameters.
SHIFT, SCALE, MASK, SEEN = "input.shift", "input.scale", "mask.", "seen."


def arrays_of(policy: Policy) -> dict[str, np.ndarray]:
    return {**policy.params, SHIFT: policy.shift, SCALE: policy.scale}


def from_arrays(
    network: Network, decoding: Decoding, arrays: Mapping[str, np.ndarray], seen: Seen | None = None
) -> Policy:
    """The inverse of `arrays_of`."""
    params = dict(arrays)
    shift, scale = params.pop(SHIFT), params.pop(SCALE)
    return Policy(network, params, shift=shift, scale=scale, decoding=decoding, seen=seen)


def _each(neuron: Neurons) -> tuple[str | Neuron, ...]:
    return tuple(neuron) if isinstance(neuron, tuple | list) else (neuron,)  # type: ignore[return-value]


def save_policy(policy: Policy, path: str | Path) -> None:
    """Writes a file that `load_policy` reads."""
    require_policy(policy, "save_policy")
    network = as_dict(policy.network)
    names = [neuron if neuron in MODELS["zero"] else OWN for neuron in _each(network["neuron"])]
    network["neuron"] = names if isinstance(network["neuron"], tuple) else names[0]
    for setting, built_in in (("chip", CHIPS), ("plasticity", RULES)):
        if network[setting] not in (None, *built_in):
            network[setting] = OWN
    del network["mask"]
    masks = read_masks(policy.network, policy.inputs, policy.outputs)
    meta: dict[str, Any] = {"network": network, "decoding": dataclasses.asdict(policy.decoding)}
    arrays = arrays_of(policy) | {MASK + name: mask for name, mask in masks.items()}
    if policy.seen is not None:
        record = vars(policy.seen)
        meta["seen"] = {name: value for name, value in record.items() if not isinstance(value, np.ndarray)}
        arrays |= {SEEN + name: value for name, value in record.items() if name not in meta["seen"]}
    files.write(Path(path), files.archive("policy", meta, arrays))


def load_policy(
    path: str | Path,
    *,
    neuron: Neurons | None = None,
    chip: str | Chip | None = None,
    plasticity: str | Rule | None = None,
) -> Policy:
    """Reads a policy.npz. One with your own neuron needs it again: a `ne.Neuron`, "file.py:name", or one a layer.

    Likewise for your own `chip`, and your own rule of `plasticity`.
    """
    path = Path(path) / "policy.npz" if Path(path).is_dir() else Path(path)
    meta, arrays = files.read_archive(path, "policy")
    try:
        network, decoding = meta["network"], meta["decoding"]
        stored = _each(network["neuron"])
        if any(map(plugins.is_file, (*stored, network.get("chip"), network.get("plasticity")))) or "mask" in network:
            raise ValueError("it names other files")
        if OWN in stored and neuron is None:
            raise UsageError("it uses your own neuron, whose code is not stored. Pass neuron='file.py:name'.")
        if OWN in stored:
            several = isinstance(neuron, tuple | list) or len(stored) == 1
            network["neuron"] = neuron if several else [neuron if name == OWN else name for name in stored]
        for setting, what, code in (("chip", "chip", chip), ("plasticity", "rule", plasticity)):
            if network.get(setting) == OWN:
                if code is None:
                    raise UsageError(
                        f"it uses your own {what}, whose code is not stored. Pass {setting}='file.py:name'."
                    )
                network[setting] = code
        masks = _popped(arrays, MASK)
        seen = Seen(**meta["seen"] | _popped(arrays, SEEN)) if "seen" in meta else None
        if "actions" not in decoding:
            raise KeyError("actions")
        policy = from_arrays(Network(**network, mask=masks or None), Decoding.from_json(decoding), arrays, seen)
        if missing := set(policy.params) - set(arrays):
            raise UsageError(f"it lacks {', '.join(sorted(missing))}. Is this the neuron or rule that it evolved with?")
    except UsageError as error:
        raise UsageError(f"cannot load {path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
    return policy


def _popped(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}


def scaled_for_spikes(policy: Policy) -> bool:
    """Only boolean input leaves a run with one scale for all channels, and no shift."""
    return bool(not policy.shift.any() and np.ptp(policy.scale) == 0 and policy.scale[0] > 1)
