"""The pass: offers each norm in a forward graph to the rules, and notes what became of it."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch.fx import Graph

from fused_norm import compat, config
from fused_norm.kernels import cache
from fused_norm.ops.target import dsl_problem, find_target, summarize
from fused_norm.passes import dump
from fused_norm.passes.origins import Origins
from fused_norm.passes.snapshot import Snapshot
from fused_norm.patterns import RULES, editing
from fused_norm.patterns.nodes import value
from fused_norm.patterns.norm import NearMiss, Norm, recognise, root_power
from fused_norm.patterns.rule import Context
from fused_norm.patterns.traffic import Traffic
from fused_norm.report import Report, Site

log = logging.getLogger(__name__)

_NOTE_PREFIX = "fused_norm.decisions:"


class Decision(NamedTuple):
    """A site as it is kept in Inductor's cache."""

    origin: int | None
    kind: str
    absorbed: list[str] | None  # `None` where it was not fused
    reason: str | None


@dataclass(frozen=True, eq=False)
class FusionPass(compat.CustomGraphPass):
    origins: Origins
    uses_gpu: bool
    dynamic_symbols: frozenset[str]
    input_alignments: tuple[int, ...]
    builds_kernels: bool = True
    rules_off: frozenset[str] = field(
        default_factory=lambda: frozenset(rule.name for rule in RULES if not getattr(config, rule.name))
    )

    def uuid(self) -> Any:
        if dump.wants_files():
            return None  # a cache hit would have no graph to dump
        return (
            cache.source_digest(Path(__file__).parents[1]),
            (dsl_problem() or cache.toolchain()) if self.uses_gpu else None,
            self.origins.digest,
            sorted(self.dynamic_symbols),
            self.input_alignments,
            sorted(self.rules_off),
            config.emulate,
            config.force,
        )

    def __call__(self, graph: Graph) -> None:
        before = dump.render(graph) if dump.wants_graphs() else None
        decisions = self._fuse_or_restore(graph) if any(map(root_power, graph.nodes)) else []
        compat.leave_note(_NOTE_PREFIX, json.dumps(decisions))
        if before is not None:
            dump.dump(before, dump.render(graph), Report(self._sites(decisions)))

    def take_sites(self) -> list[Site]:
        """The sites of the graphs compiled, or loaded from the cache, since the last call."""
        notes = compat.take_notes(_NOTE_PREFIX)
        return self._sites(Decision(*decision) for note in notes for decision in json.loads(note))

    def _sites(self, decisions: Iterable[Decision]) -> list[Site]:
        sites = []
        for origin, kind, absorbed, reason in decisions:
            module, source = self.origins.describe(origin)
            fused = absorbed is not None
            sites.append(
                Site(kind=kind, fused=fused, absorbed=set(absorbed or ()), reason=reason, module=module, source=source)
            )
        return sites

    def _fuse_or_restore(self, graph: Graph) -> list[Decision]:
        snapshot = Snapshot(graph)
        try:
            return self._decide_all(graph, _unsupported_setting())
        except Exception as error:
            log.warning("a bug in fused-norm leaves this graph to Inductor; please report it", exc_info=True)
            snapshot.restore()
            try:
                return self._decide_all(graph, f"a bug in fused-norm left this graph to Inductor ({summarize(error)})")
            except Exception:  # the bug is in recognition, so there are no sites to report
                return []

    def _decide_all(self, graph: Graph, veto: str | None) -> list[Decision]:
        traffic = None if config.force or veto else Traffic(graph)
        editing.count_mutations(graph)
        decisions = []
        # One at a time, because a rewrite replaces nodes that the next norm reads.
        for root in list(filter(root_power, graph.nodes)):
            origin, found = self.origins.number(root), recognise(root)
            if isinstance(found, NearMiss):
                decisions.append(Decision(origin, "near_miss", None, found.difference))
            elif found is not None:
                outcome = (None, veto) if veto else self._apply_first_rule(found, traffic)
                decisions.append(Decision(origin, found.kind, *outcome))
        if any(decision.absorbed is not None for decision in decisions):
            compat.stable_topological_sort(graph)
            graph.lint()
        return decisions

    def _apply_first_rule(self, norm: Norm, traffic: Traffic | None) -> tuple[list[str] | None, str | None]:
        target = find_target(value(norm.input).device, config.emulate)
        if isinstance(target, str):
            return None, target
        cuda_graphs = compat.inductor_config.triton.cudagraphs
        context = Context(target, traffic, self.dynamic_symbols, cuda_graphs, self.builds_kernels)
        first_reason = None
        for rule in RULES:
            if (match := rule.match(norm)) is None:
                continue
            reason = f"fused_norm.config.{rule.name} is off" if rule.name in self.rules_off else match.check(context)
            log.debug("%s at %s: %s", rule.name, norm.root.name, reason or "rewriting")
            if reason is None:
                match.rewrite()
                return sorted(rule.absorbed), first_reason or rule.remark
            first_reason = first_reason or reason
        return None, first_reason


def _unsupported_setting() -> str | None:
    settings = compat.inductor_config
    if settings.cpp_wrapper or settings.fx_wrapper:
        return "cpp_wrapper, fx_wrapper and AOTInductor cannot call the kernels' Python launcher"
    if settings.emulate_precision_casts:
        return "emulate_precision_casts asks for eager's intermediate roundings, which the kernels skip"
    return None
