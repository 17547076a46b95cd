"""The `neuroevo` command. Nothing heavy is imported until a command needs it."""

import atexit
import contextlib
import gc
import importlib
import sys
import time
import warnings
from collections.abc import Iterator, Sequence

from neuroevo.base import advice, cache
from neuroevo.base.errors import unknown
from neuroevo.base.version import VERSION
from neuroevo.cli import failures, flags

BEGAN = time.monotonic()
# Each command is the function NAME_command. By name: its module in this package, and its line of the help.
COMMANDS = {
    "run": ("run", "evolve a network for a task"),
    "sweep": ("run", "make a run for each point of a grid of settings, and rank them"),
    "resume": ("run", "go on with a run or a sweep where it stopped"),
    "eval": ("eval", "test a run's champion"),
    "predict": ("predict", "write a champion's answers to a file or folder of data"),
    "show": ("show", "draw the circuit of a run's champion"),
    "export": ("export", "write a run's champion as a NIR graph, as C, or for a chip"),
    "compare": ("compare", "tabulate and plot runs side by side"),
    "bench": ("bench", "measure speed on this machine"),
    "list": ("list", "show the built-in tasks, strategies and neurons"),
}


def _usage() -> str:
    lines = "".join(f"\n  {name:<9}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        f"usage: neuroevo COMMAND ...\n\nEvolve spiking neural networks.\n\ncommands:{lines}\n\n"
        "Try: neuroevo run swingup\n`neuroevo COMMAND --help` shows a command's flags."
    )


@contextlib.contextmanager
def _collecting_garbage_less_often() -> Iterator[None]:
    """Importing and tracing make many objects that stay. Searching them for cycles would add a second to each run."""
    gc.set_threshold(50_000, 50)
    atexit.register(gc.freeze)  # the last search, as Python ends, then has nothing to look at
    gc.disable()
    yield
    gc.freeze()  # what was imported in the block is never searched
    gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    own_process = arguments is None
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"neuroevo {VERSION}" if command == "--version" else _usage())
        return 0
    with warnings.catch_warnings(), advice.command_line():
        warnings.showwarning = failures.show_warning
        warnings.filterwarnings("ignore", ".*Triton", DeprecationWarning)  # ours to act on, not the user's
        try:
            if command not in COMMANDS:
                raise unknown("command", command, COMMANDS)
            with _collecting_garbage_less_often() if own_process else contextlib.nullcontext():
                if own_process and command != "bench":  # it times compiling too
                    cache.turn_on()
                module = importlib.import_module(f"neuroevo.cli.{COMMANDS[command][0]}")
            flags.call(command, getattr(module, f"{command}_command"), rest)
            return 0
        except (Exception, KeyboardInterrupt) as error:
            return failures.report(error)
