"""Recognises files from the tools that depart from NIR's equations. A file does not say what wrote it."""

import re

import numpy as np

from neuroevo.formats.nir.nesting import FlatGraph
from neuroevo.formats.nir.nodes import SPIKING, Node, kind, values
from neuroevo.formats.nir.tools import NORSE, ROCKPOOL, SINABS, SPYX, TOOLS, Tool, snap


def advice(graph: FlatGraph, dt: float | None) -> str | None:
    """If the graph looks like such a file, the words that say so. They follow its name, or "It"."""
    found = set[str]()
    for name, node in graph.nodes.items():
        if kind(node) in SPIKING:
            found |= {tool.name for tool in _writers(name, node, dt or 1.0)}
    names = [tool.name for tool in TOOLS.values() if tool.name in found]
    if not names:
        return None
    first = names[0].lower()
    return (
        f"looks like a file from {' or '.join(names)}. Read by NIR's equations, such a network fires far too little. "
        f"Name the tool: tool={first!r} in Python, or --init FILE.nir:{first}."
    )


def _writers(name: str, node: Node, dt: float) -> list[Tool]:
    """The tools that would write this node."""
    r = values(node, "r")
    if kind(node) == "IF":
        return [NORSE, SINABS, SPYX] if (r == 1).all() else []
    tau = np.ravel(getattr(node, "tau_mem" if kind(node) == "CubaLIF" else "tau")).astype(float)
    with np.errstate(all="ignore"):
        ticks, step = 1000 * tau / dt, tau * (1 - r)
        if re.search(r"LIF\w*Torch", name) or np.allclose(r, ticks * np.exp(-1 / ticks), rtol=1e-4, atol=0):
            return [ROCKPOOL]
    # Spyx counts time in steps unless it is told otherwise.
    if any(np.allclose(step, usual, rtol=1e-3, atol=0) for usual in (1, dt, dt / 1000)):
        return [SPYX]
    if not (r == 1).all():
        return []
    if (tau >= 1).all():
        return [SINABS]
    without_w_in = kind(node) == "CubaLIF" and (values(node, "w_in", 1.0) == 1).all()
    return [NORSE] if without_w_in or (snap(ticks) < 1).all() else []
