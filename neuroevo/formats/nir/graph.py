"""Opens a NIR graph, flattens its subgraphs, and finds its layers and the weights between them.

Each node and each edge counts exactly once. All that lies between two neuron nodes is one affine map.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from neuroevo.base.errors import UsageError, require, warn

# `nir` is an optional package, so its classes cannot be named here.
Node: TypeAlias = Any
Graph: TypeAlias = Any

NODE_OF = {"lif": "LIF", "cuba": "CubaLIF", "li": "LI"}  # for each of our neurons
SPIKING = ("LIF", "CubaLIF", "IF")
STATEFUL = {"LIF": "lif", "CubaLIF": "cuba", "IF": "lif", "LI": "li"}  # with our neuron for each
WIRING = ("Affine", "Linear", "Scale", "Delay", "Flatten", "Input", "Output")

Edge = tuple[str, str]
Parts = dict[str, np.ndarray]  # one layer's parameters, by what it calls them: "input", "bias", "tau", ...

Signal = TypeVar("Signal")
Linear = np.ndarray | None  # a matrix [pre, post], a vector that stands for a diagonal matrix, or None for no path


def kind(node: Node) -> str:
    return type(node).__name__


def values(node: Node, field: str, default: float | None = None) -> np.ndarray:
    """A field as a float64 vector. `default` serves where the node has no such field."""
    value = getattr(node, field, None)
    if value is not None and np.iscomplexobj(value):
        raise UsageError(f"the {field} of one of its {kind(node)} nodes is complex.")
    vector = np.asarray(default if value is None else value, float).ravel()
    if not np.isfinite(vector).all():
        raise UsageError(f"the {field} of one of its {kind(node)} nodes is not finite.")
    return vector


def matrix(node: Node) -> np.ndarray:
    """The weight of an Affine or Linear node, as `[pre, post]`."""
    *stack, post, pre = np.shape(node.weight)
    if np.prod(stack) != 1:
        raise UsageError(f"a weight of shape {[*stack, post, pre]} is a stack of matrices. Only one is read.")
    return values(node, "weight").reshape(post, pre).T


def read_graph(path: Path) -> Graph:
    """The graph as the file has it, without nir's check of shapes.

    Tools leave stale shapes in their Input and Output nodes, and `nir.read` would check subgraphs even if told not to.
    `wiring` checks the shapes of the weights themselves.
    """
    nir, h5py = require("nir", "nir"), require("h5py", "nir")
    if not path.is_file():
        raise UsageError(f"the NIR file {path} does not exist. Check the path.")
    try:
        with h5py.File(path, "r") as file:
            return nir.dict2NIRNode(_unchecked(nir.serialization.hdf2dict(file["node"])))
    except Exception as error:  # h5py and nir answer damage with many kinds of error
        raise UsageError(f"{path} is damaged, or is no NIR file ({error!r}).") from None


def _unchecked(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["type"] != "NIRGraph":
        return stored
    nodes = {name: _unchecked(node) for name, node in stored["nodes"].items()}
    return stored | {"nodes": nodes, "type_check": False}


class FlatGraph(NamedTuple):
    """A node of a subgraph is named `subgraph.node`."""

    nodes: dict[str, Node]
    feeders: dict[str, list[str]]  # for each node, those that send to it
    input: str
    output: str


def flatten(graph: Graph) -> FlatGraph:
    """Refuses a graph whose meaning is in doubt, and warns of each part that has no effect."""
    nodes: dict[str, Node] = {}
    edges: list[Edge] = []
    entrance, exit_ = _gather(graph, "", nodes, edges)
    feeders: dict[str, list[str]] = {name: [] for name in nodes}
    for pre, post in edges:
        for name in (pre, post):
            if name not in nodes:
                raise UsageError(f"the edge from {pre!r} to {post!r} names a node, {name!r}, that does not exist.")
        if pre in feeders[post]:
            warn(f"the NIR graph lists the edge from {pre!r} to {post!r} twice. It counts once.")
        else:
            feeders[post].append(pre)
    if feeders[entrance]:
        raise UsageError(f"its input {entrance!r} is fed by {feeders[entrance]}. Lead that edge to the next node.")
    flat = FlatGraph(nodes, feeders, entrance, exit_)
    _warn_of_loose_nodes(flat)
    return flat


def _gather(graph: Graph, prefix: str, nodes: dict[str, Node], edges: list[Edge]) -> Edge:
    """Adds a graph's nodes and edges to those given. The result names the nodes where signals enter and leave it."""
    entrances, exits = {}, {}
    for name, node in graph.nodes.items():
        if kind(node) == "NIRGraph":
            entrances[name], exits[name] = _gather(node, f"{prefix}{name}.", nodes, edges)
        elif prefix + name in nodes:
            raise UsageError(f"two nodes are called {prefix + name!r}, one of them in a subgraph. Rename one.")
        else:
            nodes[prefix + name] = node
    edges += [(exits.get(pre, prefix + pre), entrances.get(post, prefix + post)) for pre, post in graph.edges]

    inputs = [name for name, node in graph.nodes.items() if kind(node) == "Input"]
    outputs = [name for name, node in graph.nodes.items() if kind(node) == "Output"]
    if prefix:  # as in nir itself, a subgraph may leave them out, and begin and end where its edges do
        inputs = inputs or sorted(set(graph.nodes) - {post for _, post in graph.edges})
        outputs = outputs or sorted(set(graph.nodes) - {pre for pre, _ in graph.edges})
    if len(inputs) != 1 or len(outputs) != 1:
        which = f"the subgraph {prefix[:-1]!r}" if prefix else "a graph"
        raise UsageError(f"{which} needs one Input and one Output node, but has {inputs} and {outputs}.")
    return entrances.get(inputs[0], prefix + inputs[0]), exits.get(outputs[0], prefix + outputs[0])


def _warn_of_loose_nodes(graph: FlatGraph) -> None:
    used, waiting = set(), [graph.output]
    while waiting:
        name = waiting.pop()
        if name not in used:
            used.add(name)
            waiting += graph.feeders[name]
    if unused := sorted(set(graph.nodes) - used):
        warn(f"the NIR nodes {unused} do not lead to the output, and are left out.")
    if unfed := sorted(name for name in used if not graph.feeders[name] and name != graph.input):
        warn(f"nothing feeds the NIR nodes {unfed}, so their input is taken as zero.")


def chain(graph: FlatGraph) -> list[str]:
    """The neuron nodes, from the input to the output."""
    found = [graph.output]
    while found[0] != graph.input:
        name = found[0]
        sources = _sources(graph, name)
        if kind(graph.nodes[name]) in STATEFUL:
            sources.discard(name)
        if len(sources) != 1 or sources & set(found):
            raise UsageError(
                f"node {name!r} is fed by {sorted(sources)}. Only layered graphs are read: each layer is fed "
                "by the one before it, and perhaps by itself."
            )
        found.insert(0, sources.pop())
    return found[1:-1]


def weights_between(graph: FlatGraph, source: str, size: int, target: str) -> Linear:
    """The linear map from the `size` outputs of `source` to the input of `target`."""

    def at_source(name: str) -> Linear:
        return np.ones(size) if name == source else None

    def through(name: str, arrivals: list[Linear]) -> Linear:
        node, so_far = graph.nodes[name], _total(name, arrivals)
        if so_far is None:
            return None
        width = so_far.shape[-1]
        if hasattr(node, "weight"):
            weight = matrix(node)
            if len(weight) != width:
                raise UsageError(f"the weight of node {name!r} takes {len(weight)} values, not {width}.")
            return so_far[:, None] * weight if so_far.ndim == 1 else so_far @ weight
        for field in ("scale", "delay"):
            if (count := len(values(node, field, 1.0))) not in (1, width):
                raise UsageError(f"the {field} of node {name!r} takes {count} values, not {width}.")
        return so_far * values(node, "scale", 1.0)

    return _total(target, arriving(graph, target, at_source, through))


def bias_into(graph: FlatGraph, target: str, *, at_first: bool = False) -> np.ndarray:
    """The input of `target` while the graph's input and all neurons send zero. One value stands for all.

    `at_first`, nothing has passed a delay yet.
    """

    def through(name: str, arrivals: list[np.ndarray]) -> np.ndarray:
        node = graph.nodes[name]
        x = sum(arrivals, np.zeros(1)) * values(node, "scale", 1.0)
        if at_first:
            x = x * (values(node, "delay", 0.0) == 0)
        if hasattr(node, "weight"):
            weight = matrix(node)
            x = np.broadcast_to(x, len(weight)) @ weight
        return x + values(node, "bias", 0.0)

    return sum(arriving(graph, target, lambda _: np.zeros(1), through), np.zeros(1))


def bias_is_delayed(graph: FlatGraph, target: str) -> bool:
    return bool(np.any(bias_into(graph, target) != bias_into(graph, target, at_first=True)))


def unmixed(weight: np.ndarray) -> bool:
    """Whether a matrix is square and diagonal."""
    return weight.shape[0] == weight.shape[1] and np.count_nonzero(weight) == np.count_nonzero(np.diag(weight))


def dense(linear: Linear) -> np.ndarray:
    """The matrix of a path that `chain` has found."""
    assert linear is not None
    return np.diag(linear) if linear.ndim == 1 else linear


def _total(name: str, arrivals: list[Linear]) -> Linear:
    """Edges that meet in a node add up."""
    parts = [part for part in arrivals if part is not None]
    if not parts:
        return None
    widths = sorted({part.shape[-1] for part in parts})
    if len(widths) > 1:
        raise UsageError(f"signals of different sizes, {widths}, meet in node {name!r}.")
    if any(part.ndim == 2 for part in parts):
        parts = [dense(part) for part in parts]
    return np.sum(parts, axis=0)


def _sources(graph: FlatGraph, target: str) -> set[str]:
    """The neuron nodes, or the input, that reach `target` without passing another neuron node."""

    def union(_: str, arrivals: list[set[str]]) -> set[str]:
        return set().union(*arrivals)

    return union(target, arriving(graph, target, lambda name: {name}, union))


def arriving(
    graph: FlatGraph, target: str, at_source: Callable[[str], Signal], through: Callable[[str, list[Signal]], Signal]
) -> list[Signal]:
    """What arrives at `target` along each of its edges.

    Args:
        at_source: what the input or a neuron node sends, by its name.
        through: what any other node sends, given its name and what arrives at it.
    """
    known: dict[str, Signal] = {}

    def sent(name: str, trail: tuple[str, ...]) -> Signal:
        what = kind(graph.nodes[name])
        if name == graph.input or what in STATEFUL:
            return at_source(name)
        if what not in WIRING:
            raise UsageError(
                f"node {name!r} is a {what}. Only LIF, CubaLIF, IF, LI, CubaLI, Affine, Linear, Scale, Delay and "
                "Flatten are read."
            )
        if name in trail:
            raise UsageError(f"node {name!r} lies on a cycle without neurons.")
        if name not in known:
            known[name] = through(name, [sent(pre, (*trail, name)) for pre in graph.feeders[name]])
        return known[name]

    return [sent(name, ()) for name in graph.feeders[target]]
