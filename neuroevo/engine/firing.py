"""The firing target: a fresh network starts near it, and selection keeps the population under it."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.engine.summary import Summary
from neuroevo.kernels import cell
from neuroevo.model.network import Network, layers
from neuroevo.search.strategy import tunable

# The penalty's spread among candidates that are all over the target, as a multiple of the spread of fitness. Gentle
# pressure keeps the best scores, but only one above 1 can win where the task itself pays for spikes.
PRESSURES, AT_RATES = (0.7, 2.5), (1.0, 1.1)  # it rises with the median rate, here as a multiple of the target
GENTLE = 0.25  # under a target that is not strict. The rate then falls only as long as that costs next to nothing
NEAR = (0.6, 1.1)  # a start is near enough between these multiples of the target
MOST_TRIALS = 4  # generations that are spent on finding the start
SLOPE = 0.15  # a first guess of how far one unit of the biases' genes moves the probit of a firing rate


def spiking_layers(network: Network) -> list[int]:
    """The layers whose output is 0 or 1. A target means nothing to the others."""
    return [i for i, layer in enumerate(layers(network)) if cell.trace(layer.neuron, network.dt).binary]


def default_target(network: Network, *, spike_inputs: bool) -> float:
    """10%, and on spike data 5% from 128 neurons in a layer. A controller of that size learns more slowly at 5%."""
    return round(min(max(6.4 / max(network.hidden), 0.05), 0.1), 3) if spike_inputs else 0.1


def spiking_rate(network: Network, metrics: Mapping[str, Array]) -> Array:
    """The firing rate of all spiking neurons, from each layer's."""
    sizes = {i: network.hidden[i] for i in spiking_layers(network)}
    return jnp.sum(jnp.stack([size * metrics[f"layer{i}/firing_rate"] for i, size in sizes.items()]), 0) / sum(
        sizes.values()
    )


def penalty(rates: Array, target: float, of_fitness: Summary, of_rates: Summary, strict: bool = True) -> Array:
    """What each candidate loses for firing over the target. `rates` is `[P]`, and the summaries are the population's.

    It is measured in the population's own spread of fitness, so the reward's scale does not matter. A candidate under
    the target loses nothing, so nothing pushes a network on towards silence.
    """
    limit = tunable(target)
    rise = jnp.clip((of_rates.median / limit - AT_RATES[0]) / (AT_RATES[1] - AT_RATES[0]), 0, 1)
    # Where most get the worst score, a reward is rare. A penalty would be all that selects, and silence the network.
    gentle = jnp.where(of_fitness.median > of_fitness.lowest, GENTLE, 0.0)
    pressure = PRESSURES[0] + rise * (PRESSURES[1] - PRESSURES[0]) if strict else gentle
    excess = jnp.maximum(rates - limit, 0.0)
    return pressure * _spread(of_fitness) * excess / jnp.maximum(_spread(of_rates), 1e-4)


def _spread(values: Summary) -> Array:
    """A deviation that a few outliers do not set, and that is above zero even if all values are the same."""
    low, high = values.lower_quartile, values.upper_quartile
    deviation = jnp.where(high > low, (high - low) / 1.35, values.std)  # 1.35: as for a normal distribution
    return jnp.maximum(deviation, 1e-5 * jnp.abs(high) + 1e-20)


def starting_shifts(rates_with: Callable[[np.ndarray], Sequence[float]], network: Network, target: float) -> np.ndarray:
    """For each layer, what to add to its biases' genes so that it fires near the target. None is made to fire more.

    `rates_with(shifts)` runs a trial generation, and gives each layer's firing rate. The search is by secants.
    """
    shifts = np.zeros(len(network.hidden), np.float32)
    slopes, before = np.full(len(shifts), SLOPE), None
    spiking = np.isin(np.arange(len(shifts)), spiking_layers(network))
    for _ in range(MOST_TRIALS):
        rates = np.nan_to_num(rates_with(shifts))
        off = spiking & ((rates > NEAR[1] * target) | ((rates < NEAR[0] * target) & (shifts < 0)))
        if not off.any():
            break
        levels = _probit(rates)
        if before is not None:
            moved = shifts != before[0]
            slopes[moved] = np.clip((levels - before[1])[moved] / (shifts - before[0])[moved], SLOPE / 5, SLOPE * 5)
        before = shifts, levels
        wanted = shifts + (_probit(np.mean(NEAR) * target) - levels) / slopes
        shifts = np.where(off, np.minimum(wanted, 0), shifts).astype(np.float32)
    return shifts


def _probit(rates: np.ndarray | np.floating) -> np.ndarray:
    """On this scale a rate is nearly linear in the bias, since a neuron's current is nearly normal."""
    return np.vectorize(statistics.NormalDist().inv_cdf)(np.clip(rates, 1e-4, 0.999))
