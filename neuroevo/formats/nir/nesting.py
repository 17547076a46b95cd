"""A graph with subgraphs as one flat graph, in which each node and each edge counts exactly once."""

import warnings
from typing import NamedTuple

from neuroevo.base.errors import UsageError
from neuroevo.formats.nir.nodes import Graph, Node, kind

Edge = tuple[str, str]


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
            warnings.warn(f"the NIR graph lists the edge from {pre!r} to {post!r} twice. It counts once.", stacklevel=1)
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
        warnings.warn(f"the NIR nodes {unused} do not lead to the output, and are left out.", stacklevel=1)
    if unfed := sorted(name for name in used if not graph.feeders[name] and name != graph.input):
        warnings.warn(f"nothing feeds the NIR nodes {unfed}, so their input is taken as zero.", stacklevel=1)
