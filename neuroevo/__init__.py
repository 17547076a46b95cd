"""Evolve spiking neural networks in JAX. The names here are the public interface; all else is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuroevo.adapter import from_evosax
    from neuroevo.catalog import strategy, task
    from neuroevo.closed_loop import control
    from neuroevo.data import read_examples
    from neuroevo.decoding import Continuous, Discrete
    from neuroevo.devices import population_sum
    from neuroevo.errors import UsageError, require
    from neuroevo.experiment import evolution
    from neuroevo.kernels.layer import LowRank
    from neuroevo.mirrored import mirrored_es
    from neuroevo.network import Network
    from neuroevo.neurons import Neuron, spike
    from neuroevo.nir_export import to_nir
    from neuroevo.nir_import import from_nir
    from neuroevo.noise import normal
    from neuroevo.policy import Policy
    from neuroevo.problem import Task
    from neuroevo.runs.folder import load
    from neuroevo.runs.policy_file import load_policy, save_policy
    from neuroevo.runs.start import evolve, resume
    from neuroevo.scoring import evaluate, rollout
    from neuroevo.search import Strategy, schedule
    from neuroevo.supervised import classification, regression

__version__ = "0.1.0"

# Modules load on first use, so that `neuroevo --help` waits for no JAX.
_MODULES = {
    "adapter": "from_evosax",
    "catalog": "strategy task",
    "closed_loop": "control",
    "data": "read_examples",
    "decoding": "Continuous Discrete",
    "devices": "population_sum",
    "errors": "UsageError require",
    "experiment": "evolution",
    "kernels.layer": "LowRank",
    "mirrored": "mirrored_es",
    "network": "Network",
    "neurons": "Neuron spike",
    "nir_export": "to_nir",
    "nir_import": "from_nir",
    "noise": "normal",
    "policy": "Policy",
    "problem": "Task",
    "runs.folder": "load",
    "runs.policy_file": "load_policy save_policy",
    "runs.start": "evolve resume",
    "scoring": "evaluate rollout",
    "search": "Strategy schedule",
    "supervised": "classification regression",
}
_HOME = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = [
    "Continuous",
    "Discrete",
    "LowRank",
    "Network",
    "Neuron",
    "Policy",
    "Strategy",
    "Task",
    "UsageError",
    "classification",
    "control",
    "evaluate",
    "evolution",
    "evolve",
    "from_evosax",
    "from_nir",
    "load",
    "load_policy",
    "mirrored_es",
    "normal",
    "population_sum",
    "read_examples",
    "regression",
    "require",
    "resume",
    "rollout",
    "save_policy", "schedule",
    "spike",
    "strategy",
    "task",
    "to_nir",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'neuroevo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"neuroevo.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
