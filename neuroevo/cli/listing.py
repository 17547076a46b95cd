"""`neuroevo list`."""

import textwrap

from neuroevo import kernels
from neuroevo.base import plugins
from neuroevo.engine import catalog
from neuroevo.kernels.neurons import MODELS


def list_command() -> None:
    """Shows the built-in tasks, strategies and neurons."""
    for kind in ("tasks", "strategies"):
        print(
            f"{kind}:",
            *(f"  {n:<14}{plugins.summary(path)}" for n, path in plugins.builtin(kind).items()),
            "",
            sep="\n",
        )
    others = ", ".join(name for name in catalog.strategy_names() if name not in plugins.builtin("strategies"))
    print("more strategies, from evosax:", textwrap.indent(textwrap.fill(others, 110), "  "), "", sep="\n")
    print(f"neurons: {', '.join(MODELS['zero'])}\nback ends: auto, {', '.join(kernels.BACKENDS)}")
