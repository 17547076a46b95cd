"""What happens to an input before the first layer: running statistics, encoding into spikes, and delays."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuroevo.kernels import scalar
from neuroevo.kernels.cell import rounded
from neuroevo.kernels.layer import Undelayed

EncoderState = Array | None  # the rate code's key, or the level `[I]` that the delta code has reached

DELTA_STEP = 0.25  # standard deviations between two spikes of the delta code
MOST_COUNTED, COUNTS_A_DEVIATION = 15, 3.75  # spikes a tick in the count code: at most, and for a normalised 1
CONSTANT = 1e-6  # the variance floor: a channel whose deviation is below this share of its mean is rounding noise
FOLDS = 8  # see `_spikes_in`


class Moments(NamedTuple):
    """Statistics of raw inputs, `[I]` each. Sums of squares are centred, so large offsets cost no precision."""

    samples: Array
    mean: Array
    squares: Array
    spikes: Array  # a scalar: 1 if the inputs were boolean


def no_moments(inputs: int) -> Moments:
    zeros = jnp.zeros(inputs, jnp.float32)
    return Moments(zeros, zeros, zeros, jnp.float32(0))


def observe(x: Array, valid: Array) -> Moments:
    """The moments of the finite entries in those rows of x `[T, I]` that are `valid` `[T]`."""
    if x.dtype == bool:  # channels of spikes share one scale, so their total is enough
        steps, ones = valid.sum(dtype=jnp.float32), jnp.ones(x.shape[1], jnp.float32)
        rate = _spikes_in(x, valid) / jnp.maximum(steps * x.shape[1], 1)
        return Moments(steps * ones, rate * ones, steps * rate * (1 - rate) * ones, jnp.float32(1))
    counted = valid[:, None] & jnp.isfinite(x)
    samples, values = counted.astype(jnp.float32), jnp.where(counted, x, 0.0)
    if len(x) == 1:
        return Moments(samples[0], values[0], jnp.zeros_like(values[0]), jnp.float32(0))
    return pool(Moments(samples, values, jnp.zeros_like(values), jnp.float32(0)))


def _spikes_in(x: Array, valid: Array) -> Array:
    """On a CPU a sum of integers is slow, and one of floats stores them all first. So rows are folded as bytes."""
    rows = len(x) // FOLDS
    rest = jnp.where(valid[FOLDS * rows :], x[FOLDS * rows :].sum(1, dtype=jnp.float32), 0.0).sum()
    if not rows:
        return rest
    parts = jnp.split((x & valid[:, None])[: FOLDS * rows].astype(jnp.uint8), FOLDS)
    return sum(parts[1:], parts[0]).sum(dtype=jnp.float32) + rest


def merge(a: Moments, b: Moments) -> Moments:
    samples, gap = a.samples + b.samples, b.mean - a.mean
    shift = gap * (b.samples / jnp.maximum(samples, 1))
    return Moments(
        samples, a.mean + shift, a.squares + b.squares + shift * a.samples * gap, jnp.maximum(a.spikes, b.spikes)
    )


def pool(moments: Moments) -> Moments:
    """Merges along all leading axes."""
    samples, means, squares = (x.reshape(-1, x.shape[-1]) for x in moments[:3])
    total = samples.sum(0)
    # Summing offsets from the largest value keeps the mean of a constant channel exact.
    origin = jnp.where(total > 0, jnp.where(samples > 0, means, -jnp.inf).max(0), 0.0)
    mean = origin + jnp.where(samples > 0, samples / jnp.maximum(total, 1) * (means - origin), 0.0).sum(0)
    squares = jnp.where(samples > 0, squares + samples * (means - mean) ** 2, 0.0).sum(0)
    return Moments(total, mean, squares, moments.spikes.max())


def normalisation(moments: Moments, input_scale: str = "each") -> tuple[Array, Array]:
    """`shift` and `scale` such that `(x - shift) * scale` has a mean square of 1 over all channels.

    With `input_scale` "shared", all channels that vary have one scale, so one that seldom does stays small.
    """
    deviation = jnp.sqrt(moments.squares / jnp.maximum(moments.samples, 1))
    varies = deviation > CONSTANT * jnp.abs(moments.mean) + 1e-18
    if input_scale == "shared":
        deviation = jnp.sqrt((deviation**2).mean(where=varies))
    scale = jnp.where(varies, jnp.sqrt(varies.size / jnp.maximum(varies.sum(), 1)) / deviation, 0.0)
    spikes, rate = moments.spikes > 0, moments.mean.mean()
    scale = jnp.where(spikes, jnp.where(rate > 0, jax.lax.rsqrt(rate), 1.0), scale)
    return jnp.where(spikes, 0.0, moments.mean), jnp.where(moments.samples.max() > 0, scale, 1.0).astype(jnp.float32)


def spike_density(encoder: str, ticks: int) -> float:
    """The mean square that weight scales expect of one encoded channel."""
    counted = COUNTS_A_DEVIATION**2 / 2
    return {"current": 1.0, "rate": 0.5, "latency": 1 / ticks, "delta": 0.1, "count": counted}[encoder]


def encoded_channels(encoder: str, inputs: int) -> int:
    """How many channels the first layer gets."""
    return 2 * inputs if encoder in ("delta", "count") else inputs


def encoder_state(encoder: str, inputs: int, key: Array | None) -> EncoderState:
    if encoder == "rate":
        return jax.random.key(0) if key is None else key
    return jnp.zeros(inputs, jnp.float32) if encoder == "delta" else None


class Sensed(NamedTuple):
    """What became of some steps of input."""

    x: Array  # [T, 1 or K, channels]: what the first layer gets
    encoder: EncoderState
    moments: Moments  # of these steps alone
    events: Array  # [channels]: the spikes, or the analog values other than zero, in these steps


def sense(
    encoder: str,
    ticks: int,
    shift: Array,
    scale: Array,
    state: EncoderState,
    x: Array,
    valid: Array,
    exact: bool = False,
) -> Sensed:
    """All that happens before the first layer to x `[T, I]`, float32 or boolean, whose `valid` `[T]` steps count.

    If `exact`, no rounding is left to the compiler.
    """
    moments = observe(x, valid)
    if x.dtype != bool:
        x = jnp.where(jnp.isfinite(x), x - shift, 0.0)
    state, x = _encode_steps(encoder, ticks, state, x, scale, exact)
    fired = x if x.dtype == bool or encoder == "count" else x != 0
    return Sensed(x, state, moments, jnp.where(valid[:, None, None], fired.astype(jnp.float32), 0.0).sum((0, 1)))


def _encode_steps(
    encoder: str, ticks: int, state: EncoderState, x: Array, scale: Array, exact: bool
) -> tuple[EncoderState, Array]:
    if encoder == "current":  # its scale is in the weights, so that spikes stay boolean
        return state, x[:, None]
    if x.dtype == bool and encoder in ("rate", "latency"):
        # True is the highest level, and False is silence. The scale makes up for how rare True is.
        firing = np.ones(ticks, bool) if encoder == "rate" else np.arange(ticks) == 0
        return state, jnp.where(x[:, None] & firing[:, None], scale, 0.0)
    if exact:
        return jax.lax.scan(lambda state, row: encode(encoder, ticks, state, rounded(row * scale), True), state, x)
    return jax.lax.scan(lambda state, row: encode(encoder, ticks, state, row * scale), state, x)


def level_of(z: Array) -> Array:
    return jax.nn.sigmoid(1.7 * z)  # near the normal distribution function, so levels spread evenly over 0..1


def encode(encoder: str, ticks: int, state: EncoderState, z: Array, exact: bool = False) -> tuple[EncoderState, Array]:
    """Turns one step of normalised input `[I]` into spikes `[K, I]`; `[K, 2 I]` for the delta and count codes."""
    if encoder == "count":  # what is rounded off in one tick is made up for in the next
        rate = jnp.clip(jnp.concatenate([z, -z]) * COUNTS_A_DEVIATION, 0, MOST_COUNTED)
        so_far = jnp.round(np.arange(ticks + 1, dtype=np.float32)[:, None] * rate)
        return state, so_far[1:] - so_far[:-1]
    level = scalar.exactly(level_of)(z) if exact else level_of(z)
    if encoder == "rate":
        assert state is not None
        state, key = jax.random.split(state)
        return state, jax.random.uniform(key, (ticks, z.size), jnp.float32) < level
    if encoder == "latency":
        return state, jnp.arange(ticks)[:, None] == jnp.minimum((1 - level) * ticks, ticks - 1).astype(jnp.int32)

    def follow(reference: Array, _: None) -> tuple[Array, Array]:
        up, down = z - reference >= DELTA_STEP, reference - z >= DELTA_STEP
        return reference + DELTA_STEP * (up.astype(jnp.float32) - down), jnp.concatenate([up, down])

    assert state is not None
    return jax.lax.scan(follow, state, length=ticks)


def whole_ticks(delays: Array, longest: int) -> Array:
    """The nearest whole ticks from 0 to `longest`, as float32."""
    return jnp.clip(jnp.round(delays), 0, longest)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InputLine:
    """Delays each channel that the encoder gives. Until its first value arrives, a channel is zero."""

    delays: Array  # [C] float32: whole numbers from 0 to `longest`
    longest: int = field(metadata={"static": True})
    ticks: int = field(metadata={"static": True})  # K
    encoder: str = field(metadata={"static": True})

    def rest(self) -> Array:
        """The encoder's last rows `[R, C]`, the oldest first, as far back as the longest delay reaches."""
        held = self.encoder == "current"  # it gives a row for each step, and the others a row for each tick
        rows = -(-self.longest // self.ticks) if held else self.longest
        return jnp.zeros((rows, self.delays.size), jnp.float32)

    def run(self, past: Array | None, x: Array, length: Array | int) -> tuple[Array, Array]:
        """The last rows after `length` steps of x `[T, 1 or K, C]`, and what arrives, `[T, K, C]` of x's type."""
        steps, rows_a_step, channels = x.shape
        rows = _joined(past, x)
        last = jax.lax.dynamic_slice_in_dim(rows, length * rows_a_step, len(rows) - steps * rows_a_step)
        arriving = _shifted(*self.undelayed(past, x), self.longest)
        return last.astype(jnp.float32), arriving.reshape(steps, self.ticks, channels)

    def undelayed(self, past: Array | None, x: Array) -> Undelayed:
        each_tick = jnp.repeat(_joined(past, x), self.ticks // x.shape[1], 0)
        return Undelayed(each_tick[-(self.longest + len(x) * self.ticks) :], self.delays)


def _joined(past: Array | None, x: Array) -> Array:
    assert past is not None
    return jnp.concatenate([past.astype(x.dtype), x.reshape(-1, x.shape[-1])])


def _shifted(sent: Array, delays: Array, longest: int) -> Array:
    """`sent[longest + t - delays[c], c]` for each t and c. Each round halves the delays that are left."""
    while longest:
        shift = (longest + 1) // 2
        late = delays >= shift
        sent = jnp.where(late, sent[:-shift], sent[shift:])
        delays, longest = jnp.where(late, delays - shift, delays), longest - shift
    return sent
