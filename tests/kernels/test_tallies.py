import jax
import jax.numpy as jnp
import numpy as np

from neuroevo.kernels import scalar
from neuroevo.kernels.pallas.mosaic import tallies


def test_only_words_that_nothing_reads_are_shared_out_and_their_lanes_compute_the_same():
    def sense(alive, seen, count, mean, sensed, acted_on):
        def average(old):
            return old + jnp.tanh(seen - old) / 8

        after = count + 1, mean + jnp.tanh(seen - mean) / (count + 1), average(sensed), average(acted_on)
        return alive, seen, *after, 2 * sensed  # the last is the network's input

    def act(alive, seen, *rest):
        return alive, seen + rest[-1], *rest

    world = [np.float32(1), *np.random.default_rng(0).uniform(1, 2, (5, 5)).astype(np.float32)]
    whole, acts = (scalar.translate(jax.make_jaxpr(function)(*world))[0] for function in (sense, act))
    rest, found = tallies.split(whole, acts, 3)
    assert [len(tally.lanes) for tally in found] == [3, 2]
    assert sorted(word for tally in found for word in tally.words) == list(range(6, 16))  # the counts and means

    words = list(np.hstack(world))
    after = scalar.evaluate(rest, words)
    assert after[6:16] == words[6:16]
    for tally in found:
        for lane in tally.lanes:
            for word, value in zip(lane, scalar.evaluate(tally.program, [words[i] for i in lane]), strict=False):
                after[word] = value
    np.testing.assert_allclose(after, np.hstack(sense(*world)), rtol=1e-6)
