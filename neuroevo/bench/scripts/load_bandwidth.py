"""How close the event kernel's inner loop comes to one core's load bandwidth. Run it with `taskset -c 0`.

Both sides add rows of one 700 x 128 matrix (358 kB, so it lies in the second-level cache). The peak reads them all in
order. The kernel reads the 5% that random spikes pick, and has to find those first.
"""

import jax
import jax.numpy as jnp
import numpy as np

from neuroevo import kernels
from neuroevo.bench.timing import median_seconds
from neuroevo.kernels.events import ffi, sparse


def stream(code, _, group):
    with group() as ((_, matrix), result, _):
        every_row = sparse.Events(matrix.shape[0], None, None)
        sparse.multiply(code, every_row, [(matrix, lambda offset, vector: code.write(result, offset, vector))])


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    matrix, spikes = jnp.float32(rng.normal(size=(700, 128))), jnp.asarray(rng.random((2000, 1, 700)) < 0.05)
    in_order = jax.jit(jax.vmap(lambda tag, w: ffi.call(stream, None, (tag, w), w[0], scratch=1), (0, None)))
    by_events, tags = jax.jit(lambda x, w: kernels.project("events", x, w)), jnp.zeros(200)
    peak = 200 * matrix.nbytes / median_seconds(lambda: in_order(tags, matrix), 9)
    seconds = median_seconds(lambda: by_events(spikes, matrix), 9)
    reached = int(spikes.sum()) * matrix[0].nbytes / seconds
    print(f"in order {peak / 1e9:.0f} GB/s, by events {reached / 1e9:.0f} GB/s: {reached / peak:.0%}")
