"""Undoes a pass that failed half way."""

from torch.fx import Graph, Node, map_arg


class Snapshot:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = [(node, node.args, node.kwargs) for node in graph.nodes]

    def restore(self) -> None:
        """Rebuilds the graph, since a node that was erased cannot be put back."""
        graph = self._graph
        current = list(graph.nodes)
        for node in current:
            node.args, node.kwargs = (), {}
        for node in current:
            graph.erase_node(node)
        rebuilt: dict[Node, Node] = {}
        for node, args, kwargs in self._nodes:
            args, kwargs = map_arg((args, kwargs), rebuilt.__getitem__)
            rebuilt[node] = copy = graph.create_node(node.op, node.target, args, kwargs, type_expr=node.type)
            copy.name, copy.meta = node.name, node.meta
