"""Do exported networks give the same spikes in snnTorch's own importer? Each step has its own environment:

python benchmarks/snntorch_check.py write FOLDER RUN     with neuroevo; RUN is a cartpole run
python benchmarks/snntorch_check.py check FOLDER         with torch, snntorch and nirtorch
"""

import contextlib
import importlib.metadata
import io
import sys
from pathlib import Path

import numpy as np


def write(folder: Path, run: Path) -> None:
    import neuroevo as ne

    rng, evolved = np.random.default_rng(0), ne.load(run).policy
    cases = {"cartpole": (evolved, ne.rollout(evolved, ne.task("cartpole")).observations)}
    for neuron in ("lif", "cuba"):
        shapes = {"layer0.input": (8, 48), "layer0.recurrent": (48, 48), "layer1.input": (48, 24)}
        shapes |= {"layer1.recurrent": (24, 24), "readout.weight": (24, 2)}
        params = {name: rng.normal(0, 1 / np.sqrt(shape[0]), shape) for name, shape in shapes.items()}
        params |= {"layer0.tau": rng.uniform(3, 30, 48), "layer1.bias": rng.uniform(0, 0.2, 24)}
        policy = ne.Policy(ne.Network(hidden=(48, 24), neuron=neuron), params, shift=3.0, scale=0.5)
        cases[f"two_layers_{neuron}"] = policy, rng.normal(3, 2, (500, 8))
    folder.mkdir(exist_ok=True)
    for name, (policy, x) in cases.items():
        ne.to_nir(policy, folder / f"{name}.nir", readout=False, dt=0.1)
        spikes = policy.net()(x, record=True).spikes[-1]
        np.savez(folder / f"{name}.npz", x=np.repeat(x, policy.network.ticks, axis=0), spikes=spikes)


def check(folder: Path) -> None:
    import nir
    import torch
    from snntorch.import_nir import import_from_nir

    print(*(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "snntorch", "nirtorch", "nir")))
    wrong = []
    for path in sorted(folder.glob("*.nir")):
        ours, state, theirs = np.load(path.with_suffix(".npz")), None, []
        with contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            module = import_from_nir(nir.read(path))
            for x in torch.tensor(ours["x"], dtype=torch.float32):
                spikes, state = module(x) if state is None else module(x, state)
                theirs.append(spikes.numpy().ravel())
        wrong.append(np.count_nonzero(np.array(theirs) != ours["spikes"]))
        print(f"{path.stem}: {ours['spikes'].sum():.0f} spikes in {len(theirs)} ticks, {wrong[-1]} differences")
    sys.exit(not wrong or any(wrong))


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](*map(Path, sys.argv[2:]))
