"""A chip's network as the integer arrays that its tools take."""

from pathlib import Path

import jax
import numpy as np

from neuroevo.base.errors import UsageError
from neuroevo.formats import files
from neuroevo.model import fit, lowering, synapses, trimming
from neuroevo.model.chip import Circuit
from neuroevo.model.network import chip_of
from neuroevo.model.policy import Policy, require_policy


def to_chip(policy: Policy, path: str | Path | None = None) -> dict[str, np.ndarray]:
    """The whole numbers of a policy that has a `network.chip`, without the neurons that nothing depends on.

    Args:
        policy: a chip's policy.
        path: an .npz file to write them to.

    Returns:
        The chip's arrays by name, and for the host "output_scale" and "output_offset": the readout is the outputs'
        voltage after a step's last tick, times the one, plus the other.
    """
    require_policy(policy, "to_chip")
    chip = chip_of(policy.network)
    if chip is None:
        raise UsageError("this network is not for a chip. Evolve on from it with --init and --network.chip xylo.")
    if not all(np.isfinite(values).all() for values in policy.params.values()):
        raise UsageError("this policy has parameters that are not finite, which no whole number stands for.")
    policy = trimming.trimmed(policy)
    found = synapses.listed(policy)
    fit.check_synapses(policy.network, *found.hidden_extent(found.weight != 0))
    circuit = jax.device_get(lowering.circuit(policy.network, policy.params, policy.scale))
    arrays = dict((chip.arrays or _plain)(circuit, policy.network.dt))
    arrays |= {"output_scale": np.asarray(circuit.output_scale), "output_offset": policy.params["readout.offset"]}
    if path is not None:
        files.write_npz(Path(path), arrays)
    return arrays


def _plain(circuit: Circuit, dt: float) -> dict[str, np.ndarray]:
    weights = {"input": circuit.input, "recurrent": circuit.recurrent, "shift": circuit.shift}
    arrays = {name: np.asarray(values, np.int8) for name, values in weights.items()}
    for name, values in circuit.registers.items():
        arrays[name] = np.asarray(values, np.float32 if name.startswith("tau") else np.int32)
    return arrays
