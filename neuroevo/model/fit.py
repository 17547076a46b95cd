"""What a network's chip cannot hold, each with its fix."""

from neuroevo.base.errors import UsageError
from neuroevo.model.inputs import MOST_COUNTED, encoded_channels
from neuroevo.model.network import Network, chip_of
from neuroevo.model.precision import BITS


def _refuse_over(limit: int | None, needed: int, what: str, mend: str) -> None:
    if limit is not None and needed > limit:
        raise UsageError(f"the chip has at most {limit:,} {what}, but this network needs {needed:,}. {mend}")


def check_sizes(network: Network, inputs: int, outputs: int) -> None:
    chip = chip_of(network)
    assert chip is not None
    if network.precision not in BITS or BITS[network.precision] > chip.weight_bits:
        raise UsageError(
            f"the chip's weights are whole numbers of up to {chip.weight_bits} bits, but network.precision is "
            f"{network.precision}. Leave it out, or give int{chip.weight_bits} or fewer bits."
        )
    channels, mend = encoded_channels(network.encoder, inputs), "Give the task fewer inputs."
    if inputs <= (chip.inputs or 0):
        mend = f"The {network.encoder} code takes two for each input. Use --network.encoder rate or latency."
    _refuse_over(chip.inputs, channels, "input channels", mend)
    if network.encoder == "count":
        _refuse_over(chip.input_spikes, MOST_COUNTED, "input spikes a tick", "Use --network.encoder rate or latency.")
    _refuse_over(chip.neurons, sum(network.hidden), "hidden neurons", "Lower network.hidden.")
    _refuse_over(chip.outputs, outputs, "outputs", "Give the task fewer classes or actions.")


def check_synapses(network: Network, total: int, fan_in: int, fan_out: int) -> None:
    """The synapses among hidden neurons and their largest fans, as `Chip` counts them."""
    chip = chip_of(network)
    assert chip is not None
    for name, limit, needed, what in (
        ("fan-in", chip.fan_in, fan_in, "synapses into a neuron"),
        ("fan-out", chip.fan_out, fan_out, "synapses from a neuron to other hidden neurons"),
    ):
        _refuse_over(limit, needed, what, f"Prune to that with --{name} {limit}, or lower network.hidden.")
    each = (chip.recurrent_synapses or 0) // sum(network.hidden)
    mend = f"Prune with --fan-out {each} or with --prune, or lower network.hidden."
    _refuse_over(chip.recurrent_synapses, total, "synapses among its hidden neurons", mend)


def check_input(encoder: str, is_boolean: bool) -> None:
    if encoder == "current" and not is_boolean:
        raise UsageError("a chip takes spikes, and this input is not boolean. Use --network.encoder count.")
    if encoder in ("rate", "latency") and is_boolean:
        raise UsageError("a chip takes a boolean input as the spikes that it is. Use --network.encoder current.")
