"""Do networks give the same spikes here and in another tool, in both directions? Each step has its own environment:

python tests/by_hand/check_nir_tools.py write FOLDER          with neuroevo: exports networks for each tool
python tests/by_hand/check_nir_tools.py run FOLDER TOOL...    with the tool: runs those, and exports networks of its own
python tests/by_hand/check_nir_tools.py check FOLDER          with neuroevo: imports those, and compares all spikes
"""

import contextlib
import importlib.metadata
import io
import sys
import warnings
from pathlib import Path

import numpy as np

STEPS, INPUTS, SIZES = 500, 12, (24, 16)
X = np.float32(np.random.default_rng(0).random((STEPS, INPUTS)) < 0.2)

# For each tool, the networks that it gets. Those named "default" are written without naming it.
EXPORTS = {
    "snntorch": {
        "lif": {},
        "cuba": {"neuron": "cuba"},
        "default-lif": {"dt": 0.1, "tau": 1.0},
    },
    "norse": {"lif": {}, "cuba": {"neuron": "cuba"}, "default-lif": {}, "default-cuba": {"neuron": "cuba"}},
    "spyx": {
        "lif": {"reset": "late"},
        "cuba": {"neuron": "cuba", "reset": "subtract"},
        "default-cuba": {"neuron": "cuba"},
    },
    "rockpool": {"cuba": {"neuron": "cuba", "reset": "subtract"}},
    "sinabs": {"lif": {"reset": "subtract", "recurrence": "none"}},
}


def weights(gain: float, seed: int = 1) -> list[np.ndarray]:
    """[pre, post] into each layer. They are small enough that no neuron rises by two thresholds in a step."""
    rng = np.random.default_rng(seed)
    return [np.float32(gain * rng.normal(0.04, 0.08, shape)) for shape in zip((INPUTS, *SIZES), SIZES, strict=False)]


def loop(size: int) -> np.ndarray:
    return np.float32(np.random.default_rng(size).normal(0, 0.06, (size, size)))


def write(folder: Path) -> None:
    import neuroevo as ne

    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(2)
    for tool, cases in EXPORTS.items():
        for case, settings in cases.items():
            network = ne.Network(hidden=SIZES, ticks=1, **settings)
            params = {f"layer{i}.input": w for i, w in enumerate(weights(1.5))} | {"readout.weight": np.eye(SIZES[-1])}
            params["layer0.bias"] = rng.uniform(0, 0.05, SIZES[0])
            if network.recurrence == "full":
                params |= {f"layer{i}.recurrent": loop(size) for i, size in enumerate(SIZES)}
            if "default" not in case:
                params["layer0.tau"] = rng.uniform(3, 30, SIZES[0])
                params["layer1.threshold"] = rng.uniform(1, 1.5, SIZES[1])
            policy, path = ne.Policy(network, params), folder / f"to {tool} {case}.nir"
            ne.to_nir(policy, path, readout=False, tool=None if "default" in case else tool)
            np.save(path.with_suffix(".ours.npy"), policy.net()(X, record=True).spikes[-1])


def stepped(module) -> np.ndarray:
    """The outputs of a PyTorch module that takes one step at a time, and returns its state."""
    import torch

    outputs, state = [], None
    for x in torch.tensor(X)[:, None]:
        output, state = module(x) if state is None else module(x, state)
        outputs.append(output.numpy().ravel())
    return np.array(outputs)


def linear(w: np.ndarray):
    import torch

    module = torch.nn.Linear(*w.shape, bias=False)
    module.weight.data = torch.tensor(w.T)
    return module


def snntorch():
    """Each tool gives a function that runs a graph, and its own networks as graphs, with their spikes."""
    import snntorch as snn
    import torch
    from snntorch.export_nir import export_to_nir
    from snntorch.import_nir import import_from_nir

    def own(kind, gain, **decays):
        def network():
            modules = []
            for w in weights(gain):
                each = {name: torch.full(w.shape[1:], value) for name, value in (decays | {"threshold": 1.0}).items()}
                modules += [linear(w), kind(**each, init_hidden=True)]
            return torch.nn.Sequential(*modules)

        net = network()
        spikes = np.array([net(x).numpy() for x in torch.tensor(X)])
        return export_to_nir(network(), torch.zeros(INPUTS)), spikes

    cases = {"lif": own(snn.Leaky, 1.5, beta=0.9), "cuba": own(snn.Synaptic, 0.4, alpha=0.8, beta=0.9)}
    return lambda graph: stepped(import_from_nir(graph)), cases


def norse():
    import norse.torch as norse
    import torch

    def own(cell, gain):
        net = norse.SequentialState(*(m for w in weights(gain) for m in (linear(w), cell(torch.ones(w.shape[1])))))
        return norse.to_nir(net, torch.zeros(INPUTS)), stepped(net)

    def lif(one):
        return norse.LIFBoxCell(norse.LIFBoxParameters(tau_mem_inv=100 * one, v_leak=0 * one, v_th=one))

    def cuba(one):
        return norse.LIFCell(norse.LIFParameters(200 * one, 100 * one, v_leak=0 * one, v_th=one))

    cases = {
        "lif": own(lif, 15),
        "cuba": own(cuba, 4),
        "if": own(lambda one: norse.IAFCell(norse.IAFParameters(one)), 1),
    }
    return lambda graph: stepped(norse.from_nir(graph)), cases


def spyx():
    import spyx.nir
    from flax import nnx
    from spyx import nn

    def on_time(outputs):
        """Each layer of Spyx gives its spikes a step late."""
        return np.array(outputs)[len(SIZES) :, 0]

    def own(kind, gain, **decays):
        modules, rngs = [], nnx.Rngs(0)
        for w in weights(gain):
            modules += [nnx.Linear(*w.shape, use_bias=False, rngs=rngs), kind(w.shape[1:], **decays, rngs=rngs)]
            modules[-2].kernel[...] = w
            if hasattr(modules[-1], "recurrent_w"):
                modules[-1].recurrent_w[...] = gain * loop(w.shape[1])
        net = nn.Sequential(*modules)
        graph = spyx.nir.to_nir(net, {"input": np.array([INPUTS])}, {"output": np.array(SIZES[-1:])})
        return graph, on_time(nn.run(net, X[:, None])[0])

    cases = {"lif": own(nn.LIF, 1.5, beta=0.9), "cuba": own(nn.CuBaLIF, 0.4, alpha=0.8, beta=0.9), "if": own(nn.IF, 1)}
    cases["recurrent-cuba"] = own(nn.RCuBaLIF, 0.4, alpha=0.8, beta=0.9)
    return lambda graph: on_time(spyx.nir.from_nir(graph, X[:, None], dt=graph.metadata["dt"])[1]), cases


def rockpool():
    import torch
    from rockpool.nn.combinators import Sequential
    from rockpool.nn.modules import LIFTorch, LinearTorch
    from rockpool.nn.modules.torch.nir import from_nir, to_nir

    def network():
        modules = []
        for w in weights(0.08):
            modules += [LinearTorch(w.shape, torch.tensor(w)), LIFTorch(w.shape[1], tau_syn=0.005, dt=0.0005)]
        return Sequential(*modules)

    cases = {"cuba": (to_nir(network()), network()(torch.tensor(X))[0][0].numpy())}
    return lambda graph: stepped(from_nir(graph)), cases


def sinabs():
    import sinabs
    import sinabs.layers as layers
    import torch

    def own(neurons, gain):
        def network():
            return torch.nn.Sequential(
                *(m for w in weights(gain) for m in (linear(w), neurons(torch.ones(w.shape[1]))))
            )

        return sinabs.to_nir(network(), torch.zeros(1, 1, INPUTS)), network()(torch.tensor(X)[None])[0].numpy()

    def run(graph):
        output = sinabs.from_nir(graph, batch_size=1)(torch.tensor(X))
        return (output[0] if isinstance(output, tuple) else output).numpy()

    cases = {"lif": own(lambda one: layers.LIF(10 * one, spike_threshold=one), 12)}
    return run, cases | {"if": own(lambda one: layers.IAF(spike_threshold=one), 0.6)}


def run(folder: Path, *tools: str) -> None:
    import nir

    for tool in tools:
        print(*(f"{name} {importlib.metadata.version(name)}" for name in (tool, "nir")))
        plain = contextlib.nullcontext() if tool == "spyx" else importlib.import_module("torch").no_grad()
        with contextlib.redirect_stdout(io.StringIO()), plain:
            respond, cases = globals()[tool]()
            for case, (graph, spikes) in cases.items():
                nir.write(folder / f"from {tool} {case}.nir", graph)
                np.save(folder / f"from {tool} {case}.theirs.npy", spikes)
            for path in folder.glob(f"to {tool} *.nir"):
                np.save(path.with_suffix(".theirs.npy"), respond(nir.read(path)))


def check(folder: Path) -> None:
    import neuroevo as ne

    for result in sorted(folder.glob("*.theirs.npy")):
        name = result.name.removesuffix(".theirs.npy")
        theirs, (direction, tool, _), note = np.load(result), name.split(), ""
        if direction == "to":
            ours = np.load(folder / f"{name}.ours.npy")
        else:
            ours = ne.from_nir(folder / f"{name}.nir", tool=tool).net()(X, record=True).spikes[-1]
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                try:
                    ne.from_nir(folder / f"{name}.nir", dt={"snntorch": 0.1, "rockpool": 0.5}.get(tool, 1))
                except ne.UsageError as error:
                    note = str(error)
            note = (
                "; recognised" if tool in (note + str([w.message for w in said])).lower().partition("looks")[2] else ""
            )
        ours = np.asarray(ours)[: len(theirs)]
        print(f"{name}: {theirs.sum():.0f} spikes there, {ours.sum():.0f} here, {(ours != theirs).sum()} differ{note}")


if __name__ == "__main__":
    {"write": write, "run": run, "check": check}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
