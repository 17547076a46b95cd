"""`neuroevo export`."""

from pathlib import Path

from neuroevo.base.errors import UsageError
from neuroevo.formats import nir
from neuroevo.formats.chip_arrays import to_chip
from neuroevo.runs import folder, stored
from neuroevo.runs.exporting import export_c

RUN_FILES = ("policy", "checkpoint", "init", "mask")


def export_command(
    dir: str,
    file: str,
    /,
    *,
    readout: bool = True,
    dt: float | None = None,
    tool: str | None = None,
    self_test: bool = False,
    board: bool = False,
    neuron: str | None = None,
) -> None:
    """Writes a run's champion: FILE.nir is a NIR graph, FILE.c is C with a header, FILE.npz a chip's integer arrays.

    Args:
        readout: NIR: end in the last layer's spikes.
        dt: NIR: the time step in ms of the tool that will run it (the run's).
        tool: NIR: write it for norse, rockpool, sinabs, snntorch or spyx.
        self_test: C: also write a program that replays an episode, and compares each step with the policy's.
        board: C: also write the self-test, and the files that run it on QEMU's Cortex-M3.
        neuron: C: your own neuron as file.py:name, if its file has moved.
    """
    suffix = Path(file).suffix.lower()
    if suffix not in (".nir", ".c", ".npz"):
        raise UsageError(f"the file to write must end in .nir, .c or .npz, but is {file}.")
    given = {
        ".nir": {"--no-readout": not readout, "--dt": dt is not None, "--tool": tool is not None},
        ".c": {"--self-test": self_test, "--board": board, "--neuron": neuron is not None},
    }
    for kind, flags in given.items():
        for flag, used in flags.items():
            if used and kind != suffix:
                raise UsageError(f"{flag} is for a file that ends in {kind}. Leave it out.")
    if suffix == ".c":
        _write_c(Path(dir), Path(file), self_test, board, neuron)
    elif suffix == ".npz":
        _write_arrays(Path(dir), Path(file))
    else:
        _write_nir(Path(dir), Path(file), readout, dt, tool)


def _write_c(place: Path, file: Path, self_test: bool, board: bool, neuron: str | None) -> None:
    size = export_c(place, file, self_test=self_test, board=board, neuron=neuron)
    print(f"wrote {', '.join(map(str, size.files))}")
    if size.flash is None:
        print(f"flash: {size.constants:,} bytes of constants, and the code, which takes arm-none-eabi-gcc to measure")
    else:
        print(f"flash: {size.flash:,} bytes on a Cortex-M3, with soft floats and {size.constants:,} of constants")
    print(f"RAM: {size.state:,} bytes of state, and {size.stack:,} of arrays on the stack")


def _write_arrays(place: Path, file: Path) -> None:
    folder.require_run(place)
    if file.resolve().parent == place.resolve() and file.name.partition(".")[0].lower() in RUN_FILES:
        raise UsageError(f"{file} would replace a file of the run. Choose another name.")
    policy = stored.champion(place, {})
    to_chip(policy, file)
    print(f"wrote {file}. It takes the {policy.network.encoder} encoder's spikes, {policy.network.ticks} ticks a step.")


def _write_nir(place: Path, file: Path, readout: bool, dt: float | None, tool: str | None) -> None:
    folder.require_run(place)
    network = folder.read_settings(place)["network"]
    nir.check_model(network.get("neuron", "lif"), on_chip=network.get("chip", "none") != "none")
    policy = stored.champion(place, {})
    graph = nir.to_nir(policy, file, readout=readout, dt=dt, tool=tool)
    step, ticks = 1000 * graph.metadata["dt"], policy.network.ticks
    holding = f", holding each input for {ticks}" if ticks > 1 else ""
    print(f"wrote {file}. Run it in steps of {step:g} ms{holding}.")
    if tool is None:
        print("Norse, Rockpool, Sinabs, snnTorch and Spyx each depart from NIR's equations. Name yours with --tool.")
