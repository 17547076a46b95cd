"""A chip: its neuron as a function of whole numbers, and its limits as data."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.base.errors import UsageError, check_choice, check_count
from neuroevo.kernels import cell
from neuroevo.kernels.neurons import Neuron, Step, Values

REGISTERS = ("threshold", "bias", "most_spikes", "tau", "tau_synapse")  # the `params` of a chip's step
STAND_IN = {"neuron": "cuba", "reset": "subtract"}  # the float network whose parameters a chip's are rounded from


class Circuit(NamedTuple):
    """A network as a chip holds it: M neurons, the hidden layers' and then the outputs', on C input channels."""

    input: Array  # [C, M], whole numbers
    recurrent: Array  # [M, M], whole numbers. The outputs' rows are zero
    shift: int | Array  # a spike adds its weight times 2 ** shift
    registers: dict[str, Array]  # [M] each
    output_scale: Array  # [O]: the readout is an output's voltage times this, plus "readout.offset"


@dataclass(frozen=True, eq=False)
class Chip:
    """A chip whose neurons all update together, on the inputs of this tick and each other's spikes of the last.

    Args:
        step: `step(params, state, current, dt) -> (state, spikes)`, as for a `Neuron`, on whole numbers that float32
            holds. `params` are "threshold", "bias" and "most_spikes", and "tau" and "tau_synapse" in ms.
        state: each state variable's value at rest. "v" is the voltage, which is read from the outputs.
        accumulator: the state variable to which `step` adds `current`, if each spike's addition saturates.
        gain: `gain(tau_synapse, dt)`: the voltage that a weight of 1 adds over all ticks. By default 1.
        arrays: `arrays(circuit, dt) -> dict` names the exported arrays as the chip's own tools do.
        weight_bits: of a signed weight.
        weight_shift: the most bits by which weights can be shifted up.
        state_bits: of a signed state variable.
        input_spikes: the most in a tick, on one input channel.
        spikes: likewise, of a hidden neuron.
        output_spikes: likewise, of an output.
        inputs: the most input channels. None, here and below, is no limit.
        neurons: the most hidden neurons.
        outputs: the most outputs.
        fan_in: the most synapses into a hidden neuron.
        fan_out: the most synapses from a hidden neuron to hidden neurons.
        recurrent_synapses: the most synapses among all hidden neurons, within a layer or from one to the next.
    """

    step: Step
    _: KW_ONLY
    state: Mapping[str, float]
    accumulator: str | None = None
    gain: Callable[[Array, float], Array] | None = None
    arrays: Callable[[Circuit, float], Mapping[str, np.ndarray]] | None = None
    weight_bits: int = 8
    weight_shift: int = 0
    state_bits: int = 16
    input_spikes: int = 1
    spikes: int = 1
    output_spikes: int = 1
    inputs: int | None = None
    neurons: int | None = None
    outputs: int | None = None
    fan_in: int | None = None
    fan_out: int | None = None
    recurrent_synapses: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.step) or not isinstance(self.state, Mapping) or "v" not in self.state:
            raise UsageError("a Chip needs a function of (params, state, current, dt), and a state such as {'v': 0}.")
        if self.accumulator is not None:
            check_choice("the chip's accumulator", self.accumulator, self.state)
        check_count("the chip's weight_bits", self.weight_bits, low=2, high=8)
        check_count("the chip's weight_shift", self.weight_shift, low=0, high=15)
        check_count("the chip's state_bits", self.state_bits, low=4, high=24)  # float32 holds no more
        for name in ("input_spikes", "spikes", "output_spikes"):
            check_count(f"the chip's {name}", getattr(self, name))
        for name in ("inputs", "neurons", "outputs", "fan_in", "fan_out", "recurrent_synapses"):
            if getattr(self, name) is not None:
                check_count(f"the chip's {name}", getattr(self, name))


def largest(chip: Chip) -> int:
    """The highest value of a state variable."""
    return 2 ** (chip.state_bits - 1) - 1


@functools.lru_cache(maxsize=32)
def traced(chip: Chip, dt: float) -> cell.Cell:
    """The one cell of a circuit. Hidden neurons put out spikes, and the outputs, which feed none, their voltage."""

    def step(p: Values, state: Values, current: Array, dt: float) -> tuple[Values, Array]:
        result = chip.step({name: p[f"chip_{name}"] for name in REGISTERS}, state, current, dt)
        if not (isinstance(result, tuple) and len(result) == 2 and "v" in result[0]):
            raise UsageError("a chip's step must return (state, spikes), with the state as a dict.")
        return result[0], jnp.where(p["is_output"] > 0, result[0]["v"], result[1])

    params = dict.fromkeys(("is_output", *(f"chip_{name}" for name in REGISTERS)), 0.0)  # no Neuron has a "bias"
    found = cell.trace(Neuron(step, state=chip.state, params=params), dt).unfused
    if chip.accumulator is None:
        return found
    index = cell.state_names(chip.state).index(chip.accumulator)
    return replace(found, accumulator=(index, -1.0 - largest(chip), float(largest(chip))))


def coefficients(chip: Chip, registers: Values, outputs: int, dt: float) -> tuple[Array, ...]:
    size = len(registers["threshold"])
    params = {f"chip_{name}": values for name, values in registers.items()}
    params["is_output"] = (jnp.arange(size) >= size - outputs).astype(jnp.float32)
    return traced(chip, dt).coefficients(params, size)
