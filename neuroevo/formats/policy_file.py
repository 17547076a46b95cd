"""policy.npz. Loading one never runs stored code."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neuroevo.base import plugins
from neuroevo.base.errors import UsageError
from neuroevo.formats import files
from neuroevo.kernels.neurons import MODELS
from neuroevo.model.decoding import Decoding
from neuroevo.model.network import Network
from neuroevo.model.parameters import read_masks
from neuroevo.model.policy import Policy

OWN = "<own>"  # stands for a user's neuron


def arrays_of(policy: Policy) -> dict[str, np.ndarray]:
    return {**policy.params, "input.shift": policy.shift, "input.scale": policy.scale}


def from_arrays(network: Network, decoding: Decoding, arrays: Mapping[str, np.ndarray]) -> Policy:
    params = {name: value for name, value in arrays.items() if not name.startswith(("input.", "mask."))}
    return Policy(network, params, shift=arrays["input.shift"], scale=arrays["input.scale"], decoding=decoding)


def _each(neuron: Any) -> tuple[Any, ...]:
    return tuple(neuron) if isinstance(neuron, tuple | list) else (neuron,)


def save(policy: Policy, path: Path) -> None:
    network = {field.name: getattr(policy.network, field.name) for field in dataclasses.fields(Network)}
    names = [neuron if neuron in MODELS["zero"] else OWN for neuron in _each(network["neuron"])]
    network["neuron"] = names if isinstance(network["neuron"], tuple) else names[0]
    del network["mask"]
    masks = read_masks(policy.network, policy.inputs, policy.outputs)
    meta = {"network": network, "decoding": dataclasses.asdict(policy.decoding)}
    arrays = arrays_of(policy) | {f"mask.{name}": mask for name, mask in masks.items()}
    files.write(path, files.archive("policy", meta, arrays))


def save_policy(policy: Policy, path: str | Path) -> None:
    """Writes a file that `load_policy` reads."""
    save(policy, Path(path))


def load_policy(path: str | Path, *, neuron: Any = None) -> Policy:
    """Reads a policy.npz. One with your own neuron needs it again: a `ne.Neuron`, "file.py:name", or one a layer."""
    path = Path(path) / "policy.npz" if Path(path).is_dir() else Path(path)
    meta, arrays = files.read_archive(path, "policy")
    try:
        network, decoding = meta["network"], meta["decoding"]
        stored = _each(network["neuron"])
        if any(map(plugins.is_file, stored)) or "mask" in network:
            raise ValueError("it names other files")
        if OWN in stored and neuron is None:
            raise UsageError("it uses your own neuron, whose code is not stored. Pass neuron='file.py:name'.")
        if OWN in stored:
            several = isinstance(neuron, tuple | list) or len(stored) == 1
            network["neuron"] = neuron if several else [neuron if name == OWN else name for name in stored]
        masks = {name.removeprefix("mask."): value for name, value in arrays.items() if name.startswith("mask.")}
        if "actions" not in decoding:
            raise KeyError("actions")
        policy = from_arrays(Network(**network, mask=masks or None), Decoding.from_json(decoding), arrays)
        if missing := set(policy.params) - set(arrays):
            raise UsageError(f"it lacks {', '.join(sorted(missing))}. Is this the neuron that it evolved with?")
    except UsageError as error:
        raise UsageError(f"cannot load {path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
    return policy
