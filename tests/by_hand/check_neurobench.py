"""Are our cost figures those of the neurobench package? Each step has its own environment:

python tests/by_hand/check_neurobench.py write FOLDER     with neuroevo
python tests/by_hand/check_neurobench.py check FOLDER     with torch, snntorch and neurobench
"""

import importlib.metadata
import json
import math
import sys
from pathlib import Path

import numpy as np

EXAMPLES, STEPS, TICKS, INPUTS, HIDDEN, OUTPUTS = 8, 40, 2, 12, (48, 24), 5


def write(folder: Path) -> None:
    """A sparse network of two recurrent layers, on analog values of which some are zero, and on spikes."""
    import jax

    import neuroevo as ne

    rng, (first, second) = np.random.default_rng(0), HIDDEN
    shapes = {"layer0.input": (INPUTS, first), "layer0.recurrent": (first, first), "layer1.input": (first, second)}
    shapes |= {"layer1.recurrent": (second, second), "readout.weight": (second, OUTPUTS)}
    params = {
        name: rng.normal(0, shape[0] ** -0.5, shape) * (rng.random(shape) < 0.6) for name, shape in shapes.items()
    }
    params |= {"layer0.tau": rng.uniform(3, 30, first), "layer1.bias": rng.uniform(0, 0.2, second)}
    policy = ne.Policy(ne.Network(hidden=HIDDEN, ticks=TICKS), params)
    spikes = rng.random((EXAMPLES, STEPS, INPUTS)) < 0.3
    folder.mkdir(exist_ok=True)
    for name, x in {"analog": np.float32(rng.normal(0, 1, spikes.shape) * ~spikes), "spikes": spikes}.items():
        task = ne.Task(
            lambda net, key, x=x: (0.0, {"activity": jax.vmap(net)(x).activity}), inputs=INPUTS, outputs=OUTPUTS
        )
        (folder / f"{name}.json").write_text(json.dumps(ne.evaluate(policy, task, episodes=1).costs))
        np.savez(folder / f"{name}.npz", x=x, shift=policy.shift, scale=policy.scale, **policy.params)


def torch_network(arrays):
    """The same network in PyTorch, for one example at a time. It holds what ours holds: parameters and state."""
    import torch
    from torch import nn

    def holding(module, **values):
        for name, value in values.items():
            module.register_buffer(name, torch.tensor(value, dtype=torch.float32))
        return module

    def linear(weight, bias=None):
        made = nn.Linear(*arrays[weight].shape, bias=bias is not None)
        made.weight.data = torch.tensor(arrays[weight].T.copy())
        if bias:
            made.bias.data = torch.tensor(arrays[bias])
        return made

    class Lif(nn.Module):
        def forward(self, current):
            self.v = torch.exp(-1 / self.tau) * self.v + current
            spikes = (self.v > self.threshold).float()
            self.v = self.v * (1 - spikes)
            return spikes

    class Layer(nn.Module):
        def __init__(self, name):
            super().__init__()
            rest = np.zeros_like(arrays[f"{name}.bias"])
            self.input, self.recurrent = linear(f"{name}.input", f"{name}.bias"), linear(f"{name}.recurrent")
            self.lif = holding(Lif(), tau=arrays[f"{name}.tau"], threshold=arrays[f"{name}.threshold"], v=rest)
            holding(self, feedback=rest)

        def forward(self, current):
            spikes = self.lif(current + self.feedback)
            self.feedback = self.recurrent(spikes)
            return spikes

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Layer("layer0"), Layer("layer1")
            self.readout = linear("readout.weight", "readout.bias")
            holding(self, shift=arrays["shift"], scale=arrays["scale"], out=np.zeros(OUTPUTS))
            holding(self, tau=arrays["readout.tau"], offset=arrays["readout.offset"])

        def forward(self, x):
            self.out = torch.zeros_like(self.out)
            for layer in (self.first, self.second):
                layer.lif.v, layer.feedback = torch.zeros_like(layer.lif.v), torch.zeros_like(layer.feedback)
            for step in x.unbind(1):
                held = self.first.input((step - self.shift) * self.scale)
                for _ in range(TICKS):
                    spikes = self.second(self.second.input(self.first(held)))
                    self.out = torch.exp(-1 / self.tau) * self.out + self.readout(spikes)
            return self.out + self.offset

    return Network().requires_grad_(False), Lif


def check(folder: Path) -> None:
    import torch
    from neurobench.benchmarks import Benchmark
    from neurobench.metrics.static import ConnectionSparsity, Footprint
    from neurobench.metrics.workload import ActivationSparsity, SynapticOperations
    from neurobench.models import TorchModel

    print(*(f"{name} {importlib.metadata.version(name)}" for name in ("neurobench", "torch")))
    agree = []
    for path in sorted(folder.glob("*.npz")):
        arrays, ours = dict(np.load(path)), json.loads(path.with_suffix(".json").read_text())
        network, neuron = torch_network(arrays)
        model = TorchModel(network)
        model.add_activation_module(neuron)
        examples = [(torch.tensor(x, dtype=torch.float32)[None], torch.zeros(1)) for x in arrays["x"]]
        metrics = [[Footprint, ConnectionSparsity], [ActivationSparsity, SynapticOperations]]
        found = Benchmark(model, torch.utils.data.DataLoader(examples, batch_size=None), [], [], metrics).run(
            quiet=True
        )
        operations = found["SynapticOperations"]  # for a whole example
        theirs = {
            "footprint": found["Footprint"],
            "connection_sparsity": found["ConnectionSparsity"],
            "activation_sparsity": found["ActivationSparsity"],
            "effective_acs": operations["Effective_ACs"] / STEPS,
            "effective_macs": operations["Effective_MACs"] / STEPS,
            "dense_operations": operations["Dense"] / STEPS,
        }
        ours["connection_sparsity"] = round(ours["connection_sparsity"], 4)  # as the package does
        for name, value in theirs.items():
            agree.append(math.isclose(ours[name], value, rel_tol=1e-6))
            print(f"{path.stem:7} {name:20} ours {ours[name]:<12.7g} theirs {value:<12.7g}", "DIFFER" * (not agree[-1]))
    sys.exit(not agree or not all(agree))


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](*map(Path, sys.argv[2:]))
