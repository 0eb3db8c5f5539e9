"""Undoes a pass that failed half way."""

import contextlib
import logging
from collections.abc import Iterator

from torch.fx import Graph, Node, map_arg

log = logging.getLogger(__name__)


class Snapshot:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = [(node, node.args, node.kwargs, dict(node.meta)) for node in graph.nodes]

    def restore(self) -> None:
        """Rebuilds the graph, since a node that was erased cannot be put back."""
        graph = self._graph
        current = list(graph.nodes)
        for node in current:
            node.args, node.kwargs = (), {}
        for node in current:
            graph.erase_node(node)
        rebuilt: dict[Node, Node] = {}
        for node, args, kwargs, meta in self._nodes:
            args, kwargs = map_arg((args, kwargs), rebuilt.__getitem__)
            rebuilt[node] = copy = graph.create_node(node.op, node.target, args, kwargs, type_expr=node.type)
            copy.name, copy.meta = node.name, meta


@contextlib.contextmanager
def undone_on_error(graph: Graph, warning: str) -> Iterator[None]:
    snapshot = Snapshot(graph)
    try:
        yield
    except Exception:
        log.warning(warning, exc_info=True)
        snapshot.restore()
