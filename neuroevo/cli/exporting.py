"""`neuroevo export`."""

from pathlib import Path

from neuroevo.base.errors import UsageError
from neuroevo.formats import nir
from neuroevo.runs import config as configs
from neuroevo.runs import folder


def export_command(dir: str, file: str, /, *, readout: bool = True, dt: float | None = None) -> None:
    """Writes a run's champion as a NIR graph. FILE ends in .nir.

    Args:
        readout: end in the last layer's spikes.
        dt: the time step in ms of the tool that will run it (the run's).
    """
    if Path(file).suffix.lower() != ".nir":
        raise UsageError(f"the file to write must end in .nir, but is {file}.")
    folder.require_run(Path(dir))
    nir.check_neurons(configs.read(Path(dir) / folder.CONFIG)["network"].get("neuron", "lif"))
    policy = folder.load(dir).policy
    graph = nir.to_nir(policy, file, readout=readout, dt=dt)
    step, ticks = 1000 * graph.metadata["dt"], policy.network.ticks
    print(f"wrote {file}. Run it in steps of {step:g} ms" + f", holding each input for {ticks}" * (ticks > 1) + ".")
