"""Our Xylo beside SynSense's `xylosim`, which takes a minute to build: `pip install xylosim`.

python tests/xylo_oracle.py random 2000    compares so many seeded circuits
python tests/xylo_oracle.py RUN...         compares the champions of runs, over whole episodes or test examples
python tests/xylo_oracle.py record         writes its answers to tests/fixtures/xylo, for tests that lack it
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import neuroevo as ne
from neuroevo import kernels
from neuroevo.kernels import layer
from neuroevo.model import chip, lowering, trimming
from neuroevo.model.xylo import XYLO
from neuroevo.runs import stored

FOLDER = Path(__file__).parent / "fixtures" / "xylo"
CHANNELS, HIDDEN, OUTPUTS, TICKS = 4, 9, 2, 48
RECORDED = 24  # seeds


def simulate(arrays, spikes):
    """xylosim's hidden spikes `[T, N]`, and voltages `[T, N + O]`, for exported arrays and input spikes `[T, C]`."""
    from xylosim.v2 import XyloLayer, XyloSynapse

    a = {name: np.asarray(values).tolist() for name, values in arrays.items()}
    # The simulator does not keep its synapses alive.
    wiring = [
        [[XyloSynapse(target, 0, weight) for target, weight in enumerate(row) if weight] for row in a[name]]
        for name in ("weights_in", "weights_rec", "weights_out")
    ]
    simulator = XyloLayer(
        *wiring,
        aliases=[[] for _ in a["threshold"]],
        has_bias=True,
        bias=a["bias_hidden"],
        weight_shift_inp=a["weight_shift_in"],
        dash_syns=[[dash] for dash in a["dash_syn"]],
        dash_syns_out=[[dash] for dash in a["dash_syn_out"]],
        name="oracle",
        **{name: a[name] for name in ("threshold", "threshold_out", "bias_out", "dash_mem", "dash_mem_out")},
        **{name: a[name] for name in ("weight_shift_rec", "weight_shift_out")},
    )
    simulator.evolve(np.asarray(spikes, int).tolist())
    voltages = np.array([*simulator.rec_v_mem, *simulator.rec_v_mem_out], np.int16).T
    return np.array(simulator.rec_recurrent_spikes, np.int16), voltages


def random_case(seed):
    """A circuit and its input. With an odd seed the weights of a neuron have one sign, so their order cannot matter."""
    rng, size = np.random.RandomState(seed), HIDDEN + OUTPUTS
    weights = rng.randint(-128, 128, (CHANNELS + size, size)) * (rng.rand(CHANNELS + size, size) < 0.6)
    if seed % 2:
        weights = np.minimum(np.abs(weights), 127) * rng.choice([-1, 1], size)
    weights[:CHANNELS, HIDDEN:] = weights[-OUTPUTS:] = 0

    def tau(least):
        dash = np.where(rng.rand(size) < 0.7, rng.randint(least, 4, size), rng.randint(least, 16, size))
        return np.where(dash == 0, 0, -1 / np.log1p(-(2.0 ** -np.maximum(dash, 1))))

    registers = {
        "threshold": np.minimum(np.round(2 ** rng.uniform(0, 16, size)), 32767),
        "bias": np.round(2 ** rng.uniform(0, 14.9, size)) * rng.randint(-1, 2, size),
        "most_spikes": np.repeat([31, 1], [HIDDEN, OUTPUTS]),
        "tau": tau(0),
        "tau_synapse": tau(1),
    }
    registers = {name: np.float32(values) for name, values in registers.items()}
    matrices = np.split(np.float32(weights), [CHANNELS])
    spikes = rng.randint(0, 16, (TICKS, CHANNELS)) * (rng.rand(TICKS, CHANNELS) < rng.rand())
    return chip.Circuit(*matrices, int(rng.randint(8)), registers, np.ones(OUTPUTS, np.float32)), spikes


@functools.partial(jax.jit, static_argnums=0)
def respond(backend, circuit, spikes):
    """As `simulate`, by our kernels."""
    cell, weights = chip.traced(XYLO, 1.0), lowering.as_layer(XYLO, circuit, 1.0)
    inputs = layer.Inputs(spikes[:, None].astype(jnp.float32), None, jnp.int32(len(spikes)))
    spec = layer.Spec(cell, 1, spikes=True, voltage=True)
    trace = kernels.run(backend, spec, weights, layer.rest(cell, weights), inputs)[1]
    return trace.spikes[:, 0, :HIDDEN], trace.voltage[:, 0]


def simulate_case(seed):
    circuit, spikes = random_case(seed)
    return simulate(XYLO.arrays(circuit, 1.0), spikes)


@functools.cache
def prepared(policy, backend):
    return ne.to_chip(policy), jax.jit(functools.partial(policy.net(backend=backend), record=True))


def differences(policy, x, spikes, voltages, backend="auto"):
    """How many of a policy's spikes, voltages and readouts for x `[T, inputs]` differ from the simulator's."""
    (arrays, net), ticks = prepared(policy, backend), policy.network.ticks
    output, needed = net(x), np.concatenate(trimming.needed(policy))
    readout = voltages[ticks - 1 :: ticks, needed.sum() :] * arrays["output_scale"] + arrays["output_offset"]
    ours = [np.hstack(output.spikes)[:, needed], np.hstack(output.voltage)[:, needed], output.readout]
    return sum(int((a != b).sum()) for a, b in zip(ours, (spikes, voltages[:, : needed.sum()], readout), strict=True))


def compare_run(folder):
    policy, task = ne.load(folder).policy, stored.task(folder, stored.config(folder, {})["task"])
    if task.data is None:
        sequences = [ne.rollout(policy, task, key).observations for key in range(20)]
    else:
        sequences = task.data["test"].x
    arrays, encode, ticks, wrong = ne.to_chip(policy), jax.jit(policy.net().encode), 0, {"xla": 0, "events": 0}
    for x in sequences:
        theirs = simulate(arrays, encode(x))
        ticks += len(theirs[0])
        for backend in wrong:
            wrong[backend] += differences(policy, x, *theirs, backend)
    print(f"{folder}: {len(sequences)} sequences, {ticks} ticks; differences: {wrong}")


def compare_random(count):
    wrong, saturated = {"xla": [], "events": []}, 0
    for seed in range(count):
        theirs = simulate_case(seed)
        saturated += (theirs[1] == -32768).any()
        for backend, seeds in wrong.items():
            if not all(map(np.array_equal, respond(backend, *random_case(seed)), theirs)):
                seeds.append(seed)
    print(f"{count} circuits, {saturated} with a saturated voltage. Circuits that differ, of mixed signs and of one:")
    print({backend: np.bincount(np.int32(seeds) % 2, minlength=2).tolist() for backend, seeds in wrong.items()})


def record():
    spikes, voltages = map(np.stack, zip(*map(simulate_case, range(RECORDED)), strict=True))
    policy = ne.load_policy(FOLDER / "cartpole.npz")
    x = ne.rollout(policy, ne.task("cartpole")).observations
    episode = simulate(ne.to_chip(policy), policy.net().encode(x))
    answers = {"spikes": spikes, "voltages": voltages, "x": x, "episode_spikes": episode[0]}
    np.savez_compressed(FOLDER / "xylosim.npz", **answers, episode_voltages=episode[1])


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record()
    elif sys.argv[1] == "random":
        compare_random(int(sys.argv[2]))
    else:
        for folder in sys.argv[1:]:
            compare_run(Path(folder))
