"""`neuroevo export`."""

from collections.abc import Sequence
from pathlib import Path

from neuroevo import cli
from neuroevo.base.errors import UsageError
from neuroevo.formats import nir
from neuroevo.runs import config as configs
from neuroevo.runs import folder


def export_command(arguments: Sequence[str]) -> None:
    parser = cli.Parser("export")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("file", type=Path, metavar="FILE.nir")
    parser.add_argument("--no-readout", action="store_true", help="end in the last layer's spikes")
    parser.add_argument("--dt", type=float, metavar="MS", help="the time step of the tool that will run it (the run's)")
    given = parser.strict(arguments)
    if given.file.suffix.lower() != ".nir":
        raise UsageError(f"the file to write must end in .nir, but is {given.file}.")
    folder.require_run(given.folder)
    nir.check_neurons(configs.read(given.folder / folder.CONFIG)["network"].get("neuron", "lif"))
    policy = folder.load(given.folder).policy
    graph = nir.to_nir(policy, given.file, readout=not given.no_readout, dt=given.dt)
    dt, ticks = 1000 * graph.metadata["dt"], policy.network.ticks
    print(f"wrote {given.file}. Run it in steps of {dt:g} ms" + f", holding each input for {ticks}" * (ticks > 1) + ".")
