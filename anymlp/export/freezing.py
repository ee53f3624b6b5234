"""The first step of every exporter: a graph that holds its own numbers, and only what its result needs."""

from typing import Any

import numpy as np

from ..compiler.graph import Graph, Node, Role


def freeze(graph: Graph, arrays: list[Any]) -> Graph:
    """Turn the fixed inputs into constants with these values, and drop dead nodes.

    The stream of rows is the only input that remains. It stays even if nothing reads it.
    """
    live = {*graph.results, *(p for p, node in enumerate(graph.nodes) if node.detail == (Role.STREAM, 0))}
    for position in reversed(range(len(graph.nodes))):
        if position in live:
            live.update(graph.nodes[position].args)
    moved = {old: new for new, old in enumerate(sorted(live))}

    def frozen(node: Node) -> Node:
        if node.op == "input" and node.detail[0] is Role.FIXED:
            data = np.asarray(arrays[node.detail[1]], node.dtype).tobytes()
            return node._replace(op="constant", detail=data)
        return node._replace(args=tuple(moved[arg] for arg in node.args))

    nodes = tuple(frozen(graph.nodes[old]) for old in moved)
    return Graph(nodes, (), tuple(moved[position] for position in graph.results), graph.members)
