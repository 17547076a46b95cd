"""What a neuron node means: by NIR's equations, and to each tool that departs from them.

`tests/by_hand/check_nir_tools.py` checks this against the tools themselves.
Time steps are in ms, and a file's times in seconds.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuroevo.base.errors import UsageError, check_choice
from neuroevo.formats.nir.graph import SPIKING, STATEFUL, FlatGraph, Node, kind, values

ROUNDING = 1e-6  # files hold float32, so a ratio this near to 1 is meant as 1
SLOWEST_SYNAPSE = 1e-4  # the share that it loses in a tick. Ours has unit gain, so it must lose some
LONGEST_FOLDED = 1e4  # ticks; a longer time constant is not multiplied into the weights


class Tick(NamedTuple):
    """One tick of a node: `i += synapse * (gain * x - i)`, and then `v += i - lost * v`."""

    lost: np.ndarray
    gain: np.ndarray
    synapse: np.ndarray | None = None  # without one, `i = gain * x`


Fields = dict[str, np.ndarray]
Reader = Callable[[Node, float], Tick]  # from a node and the time step
Writer = Callable[[np.ndarray, np.ndarray | None, float], Fields]  # from our time constants in ticks, and the time step


def snap(ratio: np.ndarray) -> np.ndarray:
    """Exactly 1, where only a file's rounding keeps it from that."""
    return np.where(np.abs(ratio - 1) < ROUNDING, 1.0, ratio)


def _taus(node: Node) -> tuple[np.ndarray, np.ndarray | None]:
    """Of the membrane and of any synapse, as the file has them."""
    if kind(node) == "CubaLIF":
        return values(node, "tau_mem"), values(node, "tau_syn")
    return values(node, "tau"), None


def _euler(tau: np.ndarray, dt: float) -> np.ndarray:
    """The share that one step of forward Euler loses."""
    if (snap(1000 * tau / dt) < 1).any():
        raise UsageError(f"a time constant of {1000 * tau.min():g} ms is shorter than dt = {dt:g} ms. Lower dt.")
    return snap(dt / (1000 * tau))


def _exponential(ticks: np.ndarray) -> np.ndarray:
    """The share that a tick loses, of what decays exponentially."""
    if (ticks < 0).any():
        raise UsageError("one of its time constants is negative.")
    with np.errstate(divide="ignore"):
        return -np.expm1(-1 / ticks)


_INTEGRATES = Tick(np.zeros(1), np.ones(1))  # what every tool means by IF


def _by_equations(node: Node, dt: float) -> Tick:
    if kind(node) == "IF":
        return Tick(np.zeros(1), snap(dt / 1000 * values(node, "r")))
    tau, tau_syn = _taus(node)
    lost = _euler(tau, dt)
    gain = snap(lost * values(node, "r")) * values(node, "w_in", 1.0)
    return Tick(lost, gain, None if tau_syn is None else _euler(tau_syn, dt))


def _from_spyx(node: Node, dt: float) -> Tick:
    """Its `r` is the decay, which it clips, and inputs are added as they are."""
    if kind(node) == "IF":
        return _INTEGRATES
    if kind(node) == "LI":
        return _by_equations(node, dt)
    lost = 1 - values(node, "r")
    if kind(node) == "LIF":
        return Tick(np.clip(lost, 0, 1), np.ones(1))
    synapse = np.clip(lost * values(node, "tau_mem") / values(node, "tau_syn"), SLOWEST_SYNAPSE, 1)
    return Tick(np.clip(lost, 0, 1), 1 / synapse, synapse)


def _from_norse(node: Node, dt: float) -> Tick:
    """Inputs are added to a synapse as they are. Version 1.1 writes each time constant times the step in seconds."""
    if kind(node) == "IF":
        return _INTEGRATES
    tau, tau_syn = _taus(node)
    unit = 1000 / dt if (snap(1000 * tau / dt) < 1).all() else 1.0
    lost = _euler(unit * tau, dt)
    if tau_syn is None:
        return Tick(lost, lost)
    synapse = _euler(unit * tau_syn, dt)
    return Tick(lost, lost / synapse, synapse)


def _from_rockpool(node: Node, dt: float) -> Tick:
    """Decays are exponential. A synapse, and so an LI node, decays once before its input counts."""
    if kind(node) == "IF":
        return _INTEGRATES
    tau, tau_syn = _taus(node)
    lost = _exponential(1000 * tau / dt)
    if tau_syn is None:
        return Tick(lost, 1 - lost if kind(node) == "LI" else np.ones(1))
    synapse = _exponential(1000 * tau_syn / dt)
    return Tick(lost, (1 - synapse) / synapse, synapse)


def _as_sinabs_reads(node: Node, dt: float) -> Tick:
    """Time constants are in steps, decays are exponential, and inputs are added as they are."""
    return _INTEGRATES if kind(node) == "IF" else Tick(_exponential(values(node, "tau")), np.ones(1))


def _from_sinabs(node: Node, dt: float) -> Tick:
    """A LIF layer that was made in Sinabs, and not imported, normalises its input by default."""
    tick = _as_sinabs_reads(node, dt)
    return tick._replace(gain=tick.lost) if kind(node) == "LIF" else tick


def with_gain(ticks: np.ndarray, synapse: np.ndarray | None, dt: float) -> Fields:
    """`r` and `w_in` are such that inputs are added as they are, so a tool may ignore both."""
    r = 1 / _exponential(ticks)
    if synapse is None:
        return {"tau": dt / 1000 * r, "r": r}
    w_in = 1 / _exponential(synapse)
    return {"tau_mem": dt / 1000 * r, "tau_syn": dt / 1000 * w_in, "r": r, "w_in": w_in}


def _for_norse(ticks: np.ndarray, synapse: np.ndarray | None, dt: float) -> Fields:
    """Norse takes a LIF's `r` as 1."""
    fields = with_gain(ticks, synapse, dt)
    return fields | {"r": np.ones_like(ticks)} if synapse is None else fields


def _for_most(ticks: np.ndarray, synapse: np.ndarray | None, dt: float) -> Fields:
    """snnTorch reads Norse's form too, if a layer has one time constant. Integer weights then keep their grid."""
    shared = np.ptp(ticks) == 0 and ticks[0] < LONGEST_FOLDED
    return (_for_norse if shared else with_gain)(ticks, synapse, dt)


def _for_rockpool(ticks: np.ndarray, synapse: np.ndarray | None, dt: float) -> Fields:
    """It takes its time step from `tau_mem / (1 + r)`."""
    assert synapse is not None
    return {"tau_mem": dt / 1000 * ticks, "tau_syn": dt / 1000 * synapse, "r": ticks - 1}


def _for_sinabs(ticks: np.ndarray, synapse: np.ndarray | None, dt: float) -> Fields:
    return {"tau": ticks, "r": np.ones_like(ticks)}


@dataclass(frozen=True)
class Tool:
    """Another program's way with NIR.

    Attributes:
        means: a node in a file that the tool wrote.
        write: the fields of a node for the tool to read.
        reads: what such a node then does.
        takes: the nodes that its importer runs, and "cycle" if it runs recurrence.
        resets: its default for a `lif` and for a `cuba`. NIR has no field for a reset by subtraction.
        imports_resets: whether the neurons that it imports reset like that too, and not to zero.
        step: its default time step in ms.
    """

    name: str
    means: Reader
    write: Writer
    takes: tuple[str, ...]
    reads: Reader = _by_equations
    resets: tuple[str, str] = ("zero", "zero")
    imports_resets: bool = True
    step: float | None = 1.0

    def reset(self, neuron: str) -> str:
        return self.resets[neuron == "cuba"]

    def reset_on_import(self, neuron: str) -> str:
        return self.reset(neuron) if self.imports_resets else "zero"


_USUAL, _SUBTRACTS = ("LIF", "CubaLIF", "cycle"), ("subtract", "subtract")
NIR = Tool("NIR", _by_equations, _for_most, (*_USUAL, "LI", "Delay"), step=None)
SNNTORCH = Tool("snnTorch", _by_equations, with_gain, _USUAL, resets=("late", "late"), imports_resets=False, step=0.1)
SPYX = Tool("Spyx", _from_spyx, with_gain, _USUAL, resets=("late", "subtract"))
NORSE = Tool("Norse", _from_norse, _for_norse, _USUAL)
ROCKPOOL = Tool("Rockpool", _from_rockpool, _for_rockpool, ("CubaLIF", "cycle"), _from_rockpool, _SUBTRACTS)
SINABS = Tool("Sinabs", _from_sinabs, _for_sinabs, ("LIF", "LI"), _as_sinabs_reads, _SUBTRACTS)
TOOLS = {tool.name.lower(): tool for tool in (NIR, NORSE, ROCKPOOL, SINABS, SNNTORCH, SPYX)}


def find(name: str | None) -> Tool:
    if name is None:
        return NIR
    check_choice("tool", str(name).lower(), TOOLS)
    return TOOLS[name.lower()]


def rockpools_step(graph: FlatGraph) -> float:
    """The time step at which `r = tau / dt * exp(-dt / tau)`, as Rockpool writes it."""
    from scipy.special import lambertw

    node = next(node for node in graph.nodes.values() if kind(node) in STATEFUL)
    return float(f"{1000 * _taus(node)[0][0] * lambertw(1 / values(node, 'r')[0]).real:.5g}")


def rewired_from_spyx(graph: FlatGraph) -> FlatGraph:
    """Spyx leads a recurrent layer's input into its recurrent weights, though it runs it into the neurons."""
    feeders = {name: list(sources) for name, sources in graph.feeders.items()}
    for name, node in graph.nodes.items():
        if kind(node) in SPIKING and len(feeders[name]) == 1 and name in feeders[loop := feeders[name][0]]:
            feeders[name] += [source for source in feeders[loop] if source != name]
            feeders[loop] = [name]
    return graph._replace(feeders=feeders)


def check_follows_equations(graph: FlatGraph, dt: float | None) -> None:
    """Refuses a graph that looks like a file from a tool that means something else by it.

    A file does not say what wrote it. One that does follow the equations may look the same, so we do not guess.
    """
    found = set[str]()
    for name, node in graph.nodes.items():
        if kind(node) in STATEFUL:
            found |= {tool.name for tool in _writers(name, node, dt or 1.0)}
            if re.search("reset|subtract|refract", str(node.metadata), re.IGNORECASE):
                raise UsageError(
                    f"the metadata of node {name!r} ({', '.join(node.metadata)}) describes a reset, which is not read. "
                    "To go by NIR's equations alone, pass tool='nir' in Python, or --init FILE.nir:nir."
                )
    if names := [tool.name for tool in TOOLS.values() if tool.name in found]:
        first = names[0].lower()
        raise UsageError(
            f"it looks like a file from {' or '.join(names)}, whose networks fire far too little by NIR's equations. "
            f"Name the tool: tool={first!r} in Python, or --init FILE.nir:{first}. "
            "If the graph does follow the equations, name the tool nir."
        )


def _writers(name: str, node: Node, dt: float) -> list[Tool]:
    """The tools that would write this node."""
    r = values(node, "r")
    if kind(node) == "IF":
        return [NORSE, SINABS, SPYX] if (r == 1).all() else []
    tau = _taus(node)[0]
    if (r == 1).all() and (tau >= 1).any():  # a second or more: it is meant in steps
        return [SINABS]
    if kind(node) == "LI":
        return []
    with np.errstate(all="ignore"):
        ticks, step = 1000 * tau / dt, tau * (1 - r)
        decayed = np.allclose(r, ticks * np.exp(-1 / ticks), rtol=1e-4, atol=0) and not np.allclose(r, ticks)
    if decayed or re.search(r"LIF\w*Torch", name):
        return [ROCKPOOL]
    # Spyx counts time in steps unless it is told otherwise.
    if any(np.allclose(step, usual, rtol=1e-3, atol=0) for usual in (1, dt, dt / 1000)):
        return [SPYX]
    if not (r == 1).all():
        return []
    without_w_in = kind(node) == "CubaLIF" and (values(node, "w_in", 1.0) == 1).all()
    return [NORSE] if without_w_in or (snap(ticks) < 1).all() else []
