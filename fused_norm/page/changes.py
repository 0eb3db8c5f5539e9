"""Follows a graph through our pass, and tells which launches each site's rewrite removed and added."""

import logging
from collections.abc import Callable, Mapping

from torch.fx import Graph, Node

from fused_norm.page.figures import Figure, Launch
from fused_norm.page.launches import estimate_launches
from fused_norm.page.partition import Partition
from fused_norm.report import Site

log = logging.getLogger(__name__)


class Changes:
    """Nodes go by name, which outlasts both their erasure and the undoing of a failed pass."""

    def __init__(self, graph: Graph, module_of: Callable[[Node], str]) -> None:
        self._graph, self._module_of = graph, module_of
        self._before = self._estimate()
        self._names = {node.name for node in graph.nodes}
        self._authors: dict[str, str] = {}  # for a node that came or went, the root whose rewrite did it

    def credit(self, root: Node) -> None:
        """Puts all that has changed since the last call down to the site at `root`."""
        names = {node.name for node in self._graph.nodes}
        self._authors |= dict.fromkeys(names ^ self._names, root.name)
        self._names = names

    def figures(self, sites: Mapping[str, Site]) -> list[Figure]:
        """`sites` are by the names of their roots."""
        before, after = self._before, self._estimate()
        if not (before and after):
            return [Figure((site,), (), ()) for site in sites.values()]
        launches = [*before, *after]
        old, new = ({name for launch in side for name in launch.nodes} for side in (before, after))
        related = Partition[str | int]([*sites, *range(len(launches))])
        first_with: dict[str, int] = {}
        for index, launch in enumerate(launches):
            for name in launch.nodes:
                related.join(index, first_with.setdefault(name, index))
                if name in sites:
                    related.join(index, name)
                if (name in old) != (name in new) and self._authors.get(name) in sites:
                    related.join(index, self._authors[name])
        return [
            Figure(
                tuple(sites[each] for each in part if isinstance(each, str)),
                tuple(launches[each] for each in part if isinstance(each, int) and each < len(before)),
                tuple(launches[each] for each in part if isinstance(each, int) and each >= len(before)),
            )
            for part in related.parts()
            if isinstance(part[0], str)
        ]

    def _estimate(self) -> list[Launch]:
        try:
            return estimate_launches(self._graph, self._module_of)
        except Exception:  # asking for a dump must not break a compile
            log.warning("a bug in fused-norm leaves this graph's sites undrawn; please report it", exc_info=True)
            return []
