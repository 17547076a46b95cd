"""`neuroevo list`."""

import textwrap

from neuroevo import kernels
from neuroevo.base import plugins
from neuroevo.engine import catalog
from neuroevo.kernels.neurons import MODELS
from neuroevo.model.network import CHIPS
from neuroevo.search import descent


def list_command() -> None:
    """Shows the built-in tasks, strategies and neurons."""
    for kind in ("tasks", "strategies"):
        summaries = {name: plugins.summary(path) for name, path in plugins.builtin(kind).items()}
        if kind == "strategies":
            summaries[catalog.GRADIENT] = str(descent.gradient.__doc__).partition("\n")[0]
        print(f"{kind}:", *(f"  {name:<14}{summary}" for name, summary in summaries.items()), "", sep="\n")
    others = ", ".join(name for name in catalog.strategy_names() if name not in plugins.builtin("strategies"))
    print("more strategies, from evosax:", textwrap.indent(textwrap.fill(others, 110), "  "), "", sep="\n")
    print(f"neurons: {', '.join(MODELS['zero'])}\nchips: {', '.join(CHIPS)}")
    print(f"back ends: auto, {', '.join(kernels.BACKENDS)}")
