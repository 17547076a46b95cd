"""Delays in whole ticks: their rounding, and the line that holds back the inputs. A neuron's is `kernels/axons.py`."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from neuroevo.kernels.layer import Undelayed


def whole(delays: Array, longest: int) -> Array:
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
