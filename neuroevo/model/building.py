"""Makes a `Net` from a network's settings and its parameters in physical units."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuroevo.kernels import axons, cell
from neuroevo.kernels.layer import Layer, LowRank, Readout, Weights
from neuroevo.model import chip as chips
from neuroevo.model import delays, lowering, precision
from neuroevo.model.net import Joined, Net
from neuroevo.model.network import Network, chip_of, layers, max_delays
from neuroevo.model.parameters import INPUT_DELAY, name_of


def cells_of(network: Network) -> tuple[cell.Cell, ...]:
    """What the kernels run for each layer."""
    if chip := chip_of(network):
        return (chips.traced(chip, network.dt),)
    cells = [cell.trace(settings.neuron, network.dt) for settings in layers(network)]
    if precision.is_integer(network.precision):
        cells = [traced.unfused for traced in cells]
    return tuple(map(axons.delayed, cells, max_delays(network)[1:]))


def sizes_of(network: Network, outputs: int) -> tuple[int, ...]:
    """The size of each layer that the kernels run."""
    return tuple(network.hidden) if network.chip is None else (sum(network.hidden) + outputs,)


def build(
    network: Network, params: Mapping[str, ArrayLike | LowRank], shift: ArrayLike, scale: ArrayLike, *, backend: str
) -> Net:
    """A net from parameters in physical units. For a gradient with respect to them, see `net.differentiable`.

    Args:
        network: the architecture.
        params: all that the parameter table lists. "readout.offset" may be left out where it is zero.
        shift: `[inputs]`; the net sees `(x - shift) * scale`.
        scale: `[inputs]`.
        backend: a back end's name, and not "auto".
    """
    values = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), dict(params))
    shift, scale = jnp.asarray(shift, jnp.float32), jnp.asarray(scale, jnp.float32)
    cells = cells_of(network)
    spike_input = line = joined = None
    if chip := chip_of(network):
        built: tuple[Layer, ...] = (lowering.as_layer(chip, lowering.circuit(network, values, scale), network.dt),)
        joined = Joined(tuple(network.hidden))
    else:
        built, spike_input = _layers(network, cells, values, scale)
    if longest := max_delays(network)[0]:
        line = delays.InputLine(delays.whole(values[INPUT_DELAY], longest), longest, network.ticks, network.encoder)
    return Net(
        _layers=built,
        _spike_input=spike_input,
        _shift=shift,
        _scale=scale,
        _offset=values.get("readout.offset"),
        _cells=cells,
        _ticks=network.ticks,
        _encoder=network.encoder,
        _backend=backend,
        _line=line,
        _joined=joined,
    )


def _layers(
    network: Network, cells: tuple[cell.Cell, ...], values: Mapping[str, Array], scale: Array
) -> tuple[tuple[Layer, ...], Weights | None]:
    """The layers, and in an integer network the first one's weights for an input that is boolean."""

    def matrix(name: str, *, spikes: bool, rows: Array | None = None) -> Weights:
        peak = values.get(name + precision.PEAK)
        return precision.for_kernels(values[name], network.precision, spikes=spikes, rows=rows, peak=peak)

    tau = values["readout.tau"]
    decay = jnp.where(tau > 0, jnp.exp(-network.dt / jnp.where(tau > 0, tau, 1.0)), 0.0)
    readout = Readout(matrix("readout.weight", spikes=cells[-1].binary), values["readout.bias"], decay)
    # The scale goes into the weights, so that spikes stay boolean.
    rows = scale if network.encoder == "current" else None
    first = matrix("layer0.input", spikes=False, rows=rows)
    built = []
    for i, (settings, longest) in enumerate(zip(layers(network), max_delays(network)[1:], strict=True)):
        own = {name: values[name_of(i, name)] for name in settings.params}
        if longest:
            own[axons.DELAY] = delays.whole(values[name_of(i, axons.DELAY)], longest)
        built.append(
            Layer(
                matrix(f"layer{i}.input", spikes=cells[i - 1].binary) if i else first,
                None if settings.recurrence == "none" else matrix(f"layer{i}.recurrent", spikes=cells[i].binary),
                values[f"layer{i}.bias"],
                cells[i].coefficients(own, settings.size),
                readout if i == len(cells) - 1 else None,
            )
        )
    if not precision.is_integer(network.precision):
        return tuple(built), None
    return tuple(built), matrix("layer0.input", spikes=True, rows=rows)
