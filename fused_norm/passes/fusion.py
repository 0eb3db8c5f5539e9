"""The pass: offers each norm in a forward graph to the rules, and notes what became of it."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from fused_norm import compat, config
from fused_norm.compat.settings import forbids_timing, unsupported_setting, wants_cpp
from fused_norm.kernels import cache
from fused_norm.ops import aiter_target
from fused_norm.ops.building import Kernel
from fused_norm.ops.gemm.stand_in import quantized_mm
from fused_norm.ops.target import Target, dsl_problem, summarize
from fused_norm.page.changes import Changes
from fused_norm.passes import dropout_masks, dump, failed_builds
from fused_norm.passes.counters import advance_counters_together
from fused_norm.passes.findings import Findings
from fused_norm.passes.freezing import fold_norm_weights
from fused_norm.passes.origins import Origins
from fused_norm.passes.padded_splits import cut_before_splitting
from fused_norm.passes.preparation import prepare, prepare_for_training
from fused_norm.passes.preparation.summed_products import restore_sums
from fused_norm.passes.snapshot import Snapshot, undone_on_error
from fused_norm.passes.targets import has_a_measured_chip, has_a_target, target_of
from fused_norm.patterns.activated import Activated
from fused_norm.patterns.attention import is_attention
from fused_norm.patterns.gradient import is_backward, is_in_training
from fused_norm.patterns.loss import loss_at
from fused_norm.patterns.nodes import has_bytes, is_aside, is_op, operand, readers, value
from fused_norm.patterns.norm import NearMiss, Norm, recognise, recognise_l2, recognise_statistic, root_power
from fused_norm.patterns.pointwise import is_nonlinear
from fused_norm.patterns.products import is_activated_product
from fused_norm.patterns.quantized_product import quantized_product_at
from fused_norm.patterns.sums import add_after
from fused_norm.planning import ACTIVATION_RULES, L2_RULES, RULES, STATISTIC_RULES, cost_rule, editing
from fused_norm.planning.aiter_rows import AiterRows
from fused_norm.planning.attention import MaskSpans, fuse_attention
from fused_norm.planning.choice import apply
from fused_norm.planning.costs import Costs
from fused_norm.planning.gemm.activation import fuse_product
from fused_norm.planning.gemm.linear import PRODUCTS, Linear
from fused_norm.planning.gemm.stand_ins import restore_products, stand_in_for_products
from fused_norm.planning.joins import join_in_place
from fused_norm.planning.loss import fuse_loss
from fused_norm.planning.rule import Context, Outcome, Plans, taken_along, with_backward, with_credits
from fused_norm.planning.traffic import Traffic
from fused_norm.reasons import Cause, code_in
from fused_norm.report import Report, Site
from fused_norm.tuning import table
from fused_norm.tuning.aiter_costs import AiterCosts
from fused_norm.tuning.checked_costs import CheckedCosts
from fused_norm.tuning.tuned_costs import TunedCosts, UntimedCosts, progress

log = logging.getLogger(__name__)

_NOTE_PREFIX = "fused_norm.decisions:"
_SEEN = "fused_norm_seen"  # in the metadata of an anchor, which partitioning keeps

Decision = tuple[int | None, Outcome]  # a site as it is kept in Inductor's cache, with the number of its origin


class Decided(NamedTuple):
    note: str
    dump: Callable[[], None] | None

    def announce(self) -> None:
        """Within Inductor's compilation of a graph, whose cache entry and debug folder take it in."""
        compat.leave_note(_NOTE_PREFIX, self.note)
        if self.dump:
            self.dump()


@dataclass(frozen=True, eq=False)
class FusionPass(compat.CustomGraphPass):
    origins: Origins
    uses_gpu: bool
    dynamic_symbols: frozenset[str]
    changing_symbols: frozenset[str]
    input_alignments: tuple[int, ...]
    findings: Findings | None  # of a dry run, which builds and times nothing
    may_be_recomputed: bool
    gemm_veto: str | None = None
    is_prepared: bool = False  # the graph, as a joint one is before its gradients are fused
    settings_off: frozenset[str] = field(
        default_factory=lambda: frozenset(name for name, setting in config.current().items() if not setting)
    )

    def uuid(self) -> Any:
        if dump.wants_files() or progress.get():
            return None  # a cache hit would have no graph to dump, or to tune
        return (
            cache.source_digest(Path(__file__).parents[1]),
            (dsl_problem() or cache.toolchain()) if self.uses_gpu else None,
            aiter_target.cache_key() if self.uses_gpu else None,
            failed_builds.key(),
            self.origins.digest,
            sorted(self.dynamic_symbols),
            sorted(self.changing_symbols),
            self.input_alignments,
            self.may_be_recomputed,
            sorted(self.settings_off),
            config.emulate,
            config.force,
            config.batch_invariant,
            None if forbids_timing() else table.digest(),
        )

    def __call__(self, graph: Graph) -> None:
        with failed_builds.watching(graph):
            self.draw_masks(graph)
            decided = self.decide(graph)
        decided.announce()

    def draw_masks(self, graph: Graph) -> None:
        masks = list(filter(has_a_measured_chip, dropout_masks.undrawn_masks(graph)))
        if masks and "dropout" not in self.settings_off and not unsupported_setting():
            with undone_on_error(graph, "a bug in fused-norm leaves dropout to Inductor; please report it"):
                for mask in masks:
                    dropout_masks.draw(mask)

    def decide(self, graph: Graph, veto: str | None = None) -> Decided:
        before = dump.render(graph) if dump.wants_graphs() else None
        wants_figures = dump.wants_files() or (self.findings and self.findings.wants_figures)
        changes = Changes(graph, self._module_of) if wants_figures else None
        veto = Cause.SETTING.of(unsupported_setting()) or veto
        decisions = self._fuse_or_restore(graph, veto, changes) if _has_sites(graph) else {}
        for anchor in anchors(graph):
            anchor.meta[_SEEN] = True
        sites = self._sites(decisions.values()) if changes or before is not None else []
        figures = changes.figures(dict(zip(decisions, sites, strict=True))) if changes else []
        if self.findings:
            self.findings.figures.extend(figures)
        write = None if before is None else partial(dump.dump, before, dump.render(graph), Report(sites), figures)
        return Decided(json.dumps(list(decisions.values())), write)

    def prepare_frozen_graph(self, gm: GraphModule) -> None:
        if unsupported_setting():
            return
        with undone_on_error(gm.graph, "a bug in fused-norm leaves padded GEMMs to Inductor; please report it"):
            cut_before_splitting(gm.graph)
        # Folding copies weights, so memory can run out.
        warning = "norm weights could not be folded, and are applied as without freezing"
        with failed_builds.watching(gm.graph), undone_on_error(gm.graph, warning):
            traffic = Traffic(gm.graph)
            fold_norm_weights(gm, lambda norm: self.context(norm.input, traffic, may_measure=False))
        compat.drop_unread_frozen(gm)

    def take_sites(self) -> list[Site]:
        """The sites of the graphs compiled, or loaded from the cache, since the last call."""
        notes = compat.take_notes(_NOTE_PREFIX)
        return self._sites(decision for note in notes for decision in json.loads(note))

    def _sites(self, decisions: Iterable[Decision]) -> list[Site]:
        sites = []
        for origin, (kind, fused, absorbed, reason) in decisions:
            module, source = self.origins.describe(origin)
            sites.append(
                Site(kind=kind, fused=fused, absorbed=set(absorbed), reason=reason, module=module, source=source)
            )
        return sites

    def _module_of(self, node: Node) -> str:
        return self.origins.describe(self.origins.number(node))[0]

    def _fuse_or_restore(self, graph: Graph, veto: str | None, changes: Changes | None) -> dict[str, Decision]:
        """By the names of the sites' roots."""
        snapshot = Snapshot(graph)
        try:
            return self._decide_all(graph, veto, changes)
        except Exception as error:
            log.warning("a bug in fused-norm leaves this graph to Inductor; please report it", exc_info=True)
            snapshot.restore()
            try:
                return self._decide_all(
                    graph, Cause.BUG(f"a bug in fused-norm left this graph to Inductor ({summarize(error)})")
                )
            except Exception:  # the bug is in recognition, so there are no sites to report
                return {}

    def _decide_all(self, graph: Graph, veto: str | None, changes: Changes | None = None) -> dict[str, Decision]:
        declined = {} if veto else self._stand_in(graph)
        if not (veto or self.is_prepared):
            self.prepare(graph)
        traffic = Traffic(graph)
        editing.count_mutations(graph)
        origins = {root: self.origins.number(root) for root in anchors(graph)}
        origins |= {root: self.origins.number(root) for root in declined}
        attentions, losses = (dict.fromkeys(filter(test, origins)) for test in (is_attention, loss_at))
        outcomes, activated = self._decide_attentions(attentions, traffic, veto, changes), set[Node]()
        for root, loss in ((root, loss) for root in losses if (loss := loss_at(root))):
            outcomes[root] = fuse_loss(loss, veto or self.context(root, traffic))
            if changes:
                changes.credit(root)
        # One at a time, because a rewrite replaces nodes that the next norm reads.
        for root in _branches_last(root for root in origins if root not in attentions and root not in losses):
            if outcome := taken_along(root):
                outcomes[root] = outcome
            elif is_op(root, *PRODUCTS) or root in declined:
                is_read = bool(readers(root))  # unless a rule took it as a product in 16 bits
                outcome = None if veto or not _is_anchored_product(root) else self._decide_product(root, traffic)
                if root in declined and (is_read or code_in(declined[root]) != Cause.NOT_FASTER.value):
                    outcome = (outcome or Outcome("gemm"))._replace(reason=declined[root])
                if outcome:
                    outcomes[root] = outcome
                    if changes:
                        changes.credit(root)
            elif readers(root) and (found := recognise(root) if root_power(root) else Activated.at(root)):
                if isinstance(found, Activated):
                    if found.outputs[0] in activated:  # declined at an earlier step
                        continue
                    activated.add(found.outputs[0])
                outcomes[root] = self._decide(root, found, traffic, veto)
                if changes:
                    changes.credit(root)
        if self.may_be_recomputed:  # for heads that only now lie in memory, as after an adapter
            self._decide_attentions([root for root in attentions if root not in outcomes], traffic, veto, None)
        for root, earlier in outcomes.items():  # a later site may have taken along one that was declined
            if outcome := taken_along(root):
                outcomes[root] = outcome._replace(absorbed=sorted({*outcome.absorbed, *earlier.absorbed}))
        if not veto:
            join_in_place(graph)
            restore_sums(graph)
            restore_products(graph)
        if not veto and attentions and not self.may_be_recomputed:
            advance_counters_together(graph)
        outcomes = {root: with_credits(outcome, root) for root, outcome in outcomes.items()}
        decided = [root for root in origins if root in outcomes]
        decisions = {root.name: (origins[root], with_backward(outcomes[root], root)) for root in decided}
        if any(outcome.fused or outcome.absorbed for _, outcome in decisions.values()):
            graph.lint()
        return decisions

    def _decide_attentions(
        self, roots: Iterable[Node], traffic: Traffic, veto: str | None, changes: Changes | None
    ) -> dict[Node, Outcome]:
        """Before the norms, some of which they take along."""
        outcomes, masks = {}, MaskSpans()
        for root in roots:
            if outcome := fuse_attention(root, veto or self.context(operand(root), traffic), masks):
                outcomes[root] = outcome
                if changes:
                    changes.credit(root)
        return outcomes

    def _stand_in(self, graph: Graph) -> dict[Node, str]:
        """For quantized products, in inference. Their main loops sum in different orders for different row counts."""
        if self.may_be_recomputed or config.batch_invariant or "next_gemm" in self.settings_off:
            return {}
        if not any(map(quantized_product_at, graph.nodes)):
            return {}
        editing.count_mutations(graph)
        traffic = Traffic(graph)
        return stand_in_for_products(graph, lambda node: self.context(node, traffic))

    def prepare(self, graph: Graph) -> None:
        """Only where norms and GEMMs can then be fused."""
        if not any(has_a_target(anchor) for anchor in anchors(graph) if not is_backward(anchor)):
            return
        if self.may_be_recomputed:
            prepare_for_training(graph, self.settings_off)
        else:
            prepare(graph, partial(_norms, graph), self.settings_off, self.dynamic_symbols)

    def _decide(self, root: Node, found: Norm | NearMiss, traffic: Traffic, veto: str | None) -> Outcome:
        def by(rules: Sequence[Plans], norm: Norm) -> Outcome:
            context = veto or self.context(norm.input, traffic)
            return Outcome(norm.kind, reason=context) if isinstance(context, str) else apply(rules, norm, context)

        if isinstance(found, Activated):
            return by(ACTIVATION_RULES, found)
        if isinstance(found, Norm):
            if not veto and (target := aiter_target.find(value(found.input).device)):
                return apply([AiterRows.plans], found, self._context_on(target, traffic))
            return by(RULES, found)
        near_miss = Outcome("near_miss", reason=Cause.NOT_A_NORM(found.difference))
        outcome = by(L2_RULES, l2) if (l2 := recognise_l2(root)) else near_miss
        statistic = None if veto or outcome.fused else recognise_statistic(root)
        if statistic and not isinstance(context := self.context(statistic.input, traffic), str):
            if (joined := apply(STATISTIC_RULES, statistic, context)).fused:
                return joined
            if joined.reason:
                return outcome._replace(
                    reason=f"{outcome.reason}; its statistic does not join its GEMM: {joined.reason}"
                )
        return outcome

    def _decide_product(self, product: Node, traffic: Traffic) -> Outcome | None:
        if not readers(product) or isinstance(context := self.context(product, traffic), str):
            return None
        return fuse_product(product, context)

    def context(self, node: Node, traffic: Traffic, may_measure: bool = True) -> Context | str:
        target = target_of(node)
        return Cause.DEVICE(target) if isinstance(target, str) else self._context_on(target, traffic, may_measure)

    def _context_on(self, target: Target, traffic: Traffic, may_measure: bool = True) -> Context:
        build = self.findings.note_kernels if self.findings else partial(_build_problem, target)
        return Context(
            target,
            traffic,
            # Profit depends on the row count, and so under `batch_invariant` no decision may depend on it.
            not (config.force or config.batch_invariant),
            self._costs(target, may_measure),
            self.dynamic_symbols,
            self.changing_symbols,
            self.settings_off,
            cuda_graphs=compat.inductor_config.triton.cudagraphs,
            batch_invariant=config.batch_invariant,
            may_be_recomputed=self.may_be_recomputed,
            gemm_veto=self.gemm_veto,
            is_for_cpp=wants_cpp(),
            build_problem=lambda kernels: Cause.BUILD.of(build(kernels)),
        )

    def _costs(self, target: Target, may_measure: bool) -> Costs:
        settings, is_fitted = compat.inductor_config, cost_rule.is_fitted_to(target)
        if progress.get() is None and forbids_timing():
            return Costs() if is_fitted else UntimedCosts(target.chip)
        can_run = may_measure and not self.findings and not target.emulated
        autotunes = settings.max_autotune or settings.max_autotune_gemm
        measures = may_measure and not self.findings if progress.get() else can_run and autotunes
        if target.chip is aiter_target.AITER:
            return AiterCosts(target, measures, can_run)
        return TunedCosts(target, measures) if is_fitted else CheckedCosts(target, measures, can_run)


def _build_problem(target: Target, kernels: Iterable[Kernel]) -> str | None:
    """On a GPU that the rule was not fitted to, they are timed next, and builders would disturb that."""
    return None if target.emulated else failed_builds.order(kernels, at_once=not cost_rule.is_fitted_to(target))


def anchors(graph: Graph) -> Iterator[Node]:
    """The roots of norms, attentions, losses, products with more to them and, in a graph with codes, activations."""
    tests = root_power, _is_anchored_product, is_attention, loss_at, *[is_nonlinear] * has_bytes(graph)
    return (node for node in _undecided(graph) if any(test(node) for test in tests))


def _is_anchored_product(node: Node) -> bool:
    linear = Linear.starting_at(node) if is_op(node, *PRODUCTS) and is_in_training(node) else None
    return is_op(node, quantized_mm) or is_activated_product(node) or bool(linear and linear.adapter)


def _has_sites(graph: Graph) -> bool:
    return any(anchors(graph)) or any(map(quantized_product_at, _undecided(graph)))


def _undecided(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if not is_aside(node) and _SEEN not in node.meta)


def _norms(graph: Graph) -> list[Norm]:
    roots = (root for root in _undecided(graph) if root_power(root) and has_a_target(root))
    return [norm for norm in map(recognise, roots) if isinstance(norm, Norm)]


def _branches_last(roots: Iterable[Node]) -> list[Node]:
    """A norm that only feeds an add waits, so that a norm after that add can take it along. So does a product."""

    def rank(root: Node) -> int:
        return 2 if is_op(root, *PRODUCTS) else isinstance(norm := recognise(root), Norm) and bool(add_after(norm))

    return sorted(roots, key=rank)
