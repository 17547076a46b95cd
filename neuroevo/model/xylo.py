"""SynSense's Xylo Audio 2, with one synapse for each neuron."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.kernels.neurons import Values
from neuroevo.model.chip import Chip, Circuit

LOW, HIGH = -32768.0, 32767.0


def dash(tau: Array, dt: float, least: int = 0) -> Array:
    """The shift whose decay is nearest to that of a time constant. A synapse with none would pass nothing on."""
    return jnp.clip(jnp.round(-jnp.log2(-jnp.expm1(-jnp.divide(dt, tau)))), least, 15).astype(jnp.int32)


def _leak(x: Array, bits: Array) -> Array:
    """`x >> bits`, or 1 where that leaves nothing of a positive x."""
    shifted = jnp.floor(x * (1 / (1 << bits).astype(jnp.float32)))
    return jnp.where((x > 0) & (shifted == 0), 1.0, shifted)


def _add(a: Array, b: Array) -> Array:
    return jnp.clip(a + b, LOW, HIGH)


def step(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
    i = _add(state["i"], current)
    i -= _leak(i, dash(p["tau_synapse"], dt, least=1))
    leak = _leak(state["v"], dash(p["tau"], dt))
    change = _add(i, jnp.where(leak == LOW, LOW, -leak))  # in 16 bits, the lowest number is its own negative
    v = _add(state["v"], _add(change, p["bias"]))
    # The half keeps a rounded quotient on the right side of a whole number.
    spikes = jnp.clip(jnp.floor((v + 0.5) * (1 / p["threshold"])), 0, p["most_spikes"])
    return {"v": v - spikes * p["threshold"], "i": i}, spikes


def gain(tau_synapse: Array, dt: float) -> Array:
    """A current decays once before it first reaches the voltage."""
    return ((1 << dash(tau_synapse, dt, least=1)) - 1).astype(jnp.float32)


def arrays(circuit: Circuit, dt: float) -> dict[str, np.ndarray]:
    """The arguments of `config_from_specification`, in Rockpool's `devices.xylo.syns61201`."""
    p, hidden = circuit.registers, len(circuit.recurrent) - len(circuit.output_scale)
    found: dict[str, np.ndarray] = {
        "weights_in": np.asarray(circuit.input[:, :hidden], np.int8),
        "weights_rec": np.asarray(circuit.recurrent[:hidden, :hidden], np.int8),
        "weights_out": np.asarray(circuit.recurrent[:hidden, hidden:], np.int8),
    }
    for name, name_out, values in (
        ("dash_mem", "dash_mem_out", dash(p["tau"], dt)),
        ("dash_syn", "dash_syn_out", dash(p["tau_synapse"], dt, least=1)),
        ("threshold", "threshold_out", p["threshold"]),
        ("bias_hidden", "bias_out", p["bias"]),
    ):
        found[name], found[name_out] = np.split(np.asarray(values, np.int16), [hidden])
    return found | {f"weight_shift_{part}": np.asarray(circuit.shift) for part in ("in", "rec", "out")}


XYLO = Chip(
    step,
    state={"v": 0, "i": 0},
    accumulator="i",
    gain=gain,
    arrays=arrays,
    weight_bits=8,
    weight_shift=7,
    state_bits=16,
    input_spikes=15,
    spikes=31,
    output_spikes=1,
    inputs=16,
    neurons=1000,
    outputs=8,
    fan_out=64,
    recurrent_synapses=32_000,
)
