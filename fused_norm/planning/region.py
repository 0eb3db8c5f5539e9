"""Grows the part of a graph around an anchor that one pass over its rows could compute."""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch.fx import Node

from fused_norm.ops.shapes import Size, equal, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.activated import Activated
from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.nodes import RESHAPE, is_cast, is_op, is_tensor, is_widening, operand, readers, value
from fused_norm.patterns.norm import Norm, norm_ending_at, norms_of
from fused_norm.patterns.pointwise import Formula, formula_of, leaves
from fused_norm.patterns.products import Products
from fused_norm.patterns.quantizer import Quantizer, find_quantizer
from fused_norm.patterns.short_sum import ShortSum, lookup_of, short_sum_of
from fused_norm.planning import editing
from fused_norm.planning.traffic import Traffic, is_read_from_memory, is_stored

_MOST_MEMBERS = 64
_MOST_NORMS = 3


class Total(NamedTuple):
    op: str  # one of `TOTALS`
    source: Node
    period: Size | None = None


class Region:
    """Norms of one shape, and the pointwise ops, casts, reshapes, lookups and short sums around them: its `members`.

    A node is *whole* if it has as many elements as the anchor's input. Any other is broadcast, and is never stored.
    """

    def __init__(self, anchor: Norm, traffic: Traffic, inputs: Collection[Node] | None = None) -> None:
        """Grows backward: as far as `inputs`, or else until values lie in memory anyway."""
        self.anchor, self._traffic = anchor, traffic
        self.shape, self.dims = value(anchor.input).shape, anchor.dims
        self._counts = [math.prod(self.shape)]  # equal, though symbolic sizes may not show it
        self.members: dict[Node, None] = {}
        self.norms: dict[Node, Norm] = {}  # by their results, and by what those are casts of
        self.operands: dict[Node, None] = {}
        self.sums: dict[Node, ShortSum] = {}
        self.formulas: dict[Node, Formula] = {}  # for members that are not computed as the graph has them
        self.vectors: set[Node] = set()  # operands with one number a column, in any shape
        self.totals: dict[Node, Total] = {}
        self.quantizer: Quantizer | None = None
        self.quantized: Node | None = None
        self.quantizer_problem: str | None = None
        self._stage, self._inputs = traffic.stage(anchor.input), inputs
        self._products = anchor.outputs if isinstance(anchor, Products) else ()
        self._grow_backward()
        self.leading = dict(self.members)  # those that lead to the anchor
        self.leading_operands = list(self.operands)

    def grow_forward(self, to_quantizer: bool = False) -> bool:
        """Takes in what Inductor would compute in the same kernel. Returns whether it could take all of that."""
        tried: set[Node] = set()
        self._stage = self._traffic.stage_of_norm(self.anchor.input, self.anchor.outputs)
        while True:
            if to_quantizer and self._find_quantizer(tried):
                return True
            following = self._following()
            if not following:
                return not to_quantizer
            if not any(map(self._push, following)):
                return False

    def is_whole(self, node: Node) -> bool:
        return is_tensor(node) and any(equal(value(node).numel(), count) for count in self._counts)

    @property
    def distinct_norms(self) -> list[Norm]:
        return list({norm.root: norm for norm in self.norms.values()}.values())

    @cached_property
    def site(self) -> dict[Node, None]:
        """All the nodes that it computes."""
        return self._computed() | (self.quantizer.nodes if self.quantizer else {})

    @cached_property
    def results(self) -> list[Node]:
        """The whole values that outlive the site. A view or a widening cast is left to its readers."""
        site, kept = self.site, self.quantizer.replaced["y"] if self.quantizer else ()

        def passes_on(node: Node) -> bool:
            is_stored_wide = node in self.members and is_read_from_memory(node)
            is_transparent = is_op(node, *RESHAPE) or (is_widening(node) and not is_stored_wide)
            return is_transparent and node in site and node not in self.norms

        def is_needed(node: Node) -> bool:
            return any(each not in site or (passes_on(each) and is_needed(each)) for each in readers(node))

        values = [node for node in (*self.norms, *self.members) if self.is_whole(node) and self._is_computed(node)]
        return [node for node in values if node in kept or (not passes_on(node) and is_needed(node))]

    @property
    def following_results(self) -> list[Node]:
        return [node for node in self.results if node not in self.leading]

    @cached_property
    def statistics(self) -> dict[Node, tuple[str, Norm]]:
        """Those that outlive the site."""
        return {
            node: (name, norm)
            for norm in self.distinct_norms
            for name, candidates in (("rstd", norm.rstds), ("mean", norm.means))
            for node in nodes.read_outside(candidates, self.site)
        }

    def _grow_backward(self) -> None:
        if self._products:
            self._pull(self.anchor.input)
        elif isinstance(self.anchor, Activated):
            self.members = dict.fromkeys(sorted(self.anchor.steps))
            for node in list(self.members):
                self._pull_all(self._sources(node))
        else:
            self._add_norm(self.anchor)
        self._inputs = None
        self._add_other_forms()

    def _computed(self) -> dict[Node, None]:
        found = dict(self.members) | dict.fromkeys(node for node in self._products if node in self.operands)
        for norm in self.distinct_norms:
            inputs = [node for node in (norm.input, norm.weight, norm.bias, norm.eps.factor) if node]
            found |= nodes.between(inputs, norm.results)
        return found

    def _is_computed(self, node: Node) -> bool:
        """Not just another form of an operand, nor what a backward repeats of the forward, whose bits must stay."""
        if is_backward(self.anchor.root) and not is_backward(node):
            return False
        while node in self.members and (is_cast(node) or is_op(node, *RESHAPE)):
            if is_cast(node) and self._is_a_product(node):
                return True
            node = operand(node)
        return node in self.members or (node in self.norms and bool(self.norms[node].outputs))

    def _add_norm(self, norm: Norm) -> None:
        forms = (
            form
            for result in norm.results
            for form in (*nodes.path(nodes.strip(result), result)[::-1], nodes.strip(result))
        )
        self.norms |= dict.fromkeys(forms, norm)
        self._counts += [value(node).numel() for node in norm.outputs if not self.is_whole(node)]
        self._pull(norm.input)
        self.operands |= dict.fromkeys(
            node for node in (norm.weight, norm.bias) if node and not self._absorb_small(node)
        )

    def _pull_all(self, sources: Iterable[Node]) -> None:
        for node in sources:
            self._pull(node)

    def _pull(self, node: Node) -> None:
        if node in self.members or node in self.norms or node in self.operands:
            return
        is_input = node in self._inputs if self._inputs is not None else self._lies_in_memory(node)
        if is_input or not (self._absorb_whole(node) if self.is_whole(node) else self._absorb_small(node)):
            self.operands[node] = None

    def _lies_in_memory(self, node: Node) -> bool:
        if self._is_a_product(node):
            return node in self._products
        return is_stored(node) or (self.is_whole(node) and self._traffic.is_read_earlier(node, self._stage))

    def _is_a_product(self, node: Node) -> bool:
        """In any form. One with an adapter in fp32 ends in a cast itself."""
        return nodes.strip(node, lambda each: _is_form(each) and each not in self._products) in self._products

    def _absorb_whole(self, node: Node) -> bool:
        if len(self.members) >= _MOST_MEMBERS:
            return False
        if self._inputs is None and (norm := norm_ending_at(node)) and node <= max(norm.outputs):
            if self._can_take(norm):
                self._add_norm(norm)
            return node in self.norms
        if self._has_our_rows(node) and not self._products and (total := short_sum_of(node)):
            self.sums[node] = total
            self.members |= dict.fromkeys(total.nodes)
            self.operands |= dict.fromkeys(total.sources)
            return True
        if not self._is_known(node):
            return False
        self._add_member(node)
        return True

    def _add_member(self, node: Node) -> None:
        if is_op(node, *RESHAPE) and self.is_whole(node) and not self.is_whole(operand(node)):
            self._counts.append(value(operand(node)).numel())
        self.members[node] = None
        self._pull_all(self._sources(node))

    def _absorb_small(self, node: Node) -> bool:
        """Only where that leaves Inductor nothing to compute."""
        if self._inputs is not None or is_op(node, *RESHAPE) or not self._is_free(node):
            return False
        self._add_member(node)
        return True

    def _is_free(self, node: Node) -> bool:
        """Whether a few known steps compute it from what lies in memory."""
        pending, seen = [node], {node}
        while pending:
            if len(seen) > _MOST_MEMBERS or not self._is_known(step := pending.pop()):
                return False
            computed = {each for each in self._sources(step) if value(each).is_floating_point() and not is_stored(each)}
            pending += computed - seen
            seen |= computed
        return True

    def _is_known(self, node: Node) -> bool:
        if lookup := lookup_of(node):
            return self._has_our_rows(node) and is_stored(lookup.table)
        return (is_op(node, *RESHAPE) and self.is_whole(node)) or formula_of(node) is not None

    def _has_our_rows(self, node: Node) -> bool:
        return self.dims == 1 and same_shape(value(node).shape[-1:], self.shape[-1:])

    def _sources(self, node: Node) -> list[Node]:
        if node in self.sums:
            return []
        if lookup := lookup_of(node):
            return [lookup.table, lookup.indices]
        found = [operand(node)] if is_op(node, *RESHAPE) else leaves(formula_of(node))
        return [each for each in found if isinstance(each, Node)]

    def _can_take(self, norm: Norm) -> bool:
        is_alike = norm.dims == self.dims and same_shape(value(norm.input).shape, self.shape)
        return is_alike and len(self.distinct_norms) < _MOST_NORMS and not self._products

    def _add_other_forms(self) -> None:
        """The narrowing casts of its members, and the repeats of them that an inference graph keeps."""
        pending = [node for node in self.members if self.is_whole(node) and self._is_computed(node)]
        while pending:
            node = pending.pop()
            casts = (each for each in readers(node) if is_cast(each) and not _only_widens(each))
            siblings = (each for source in self._sources(node)[:1] for each in readers(source))
            alike = (each for each in siblings if not is_cast(each) and _repeats(each, node))
            repeats = (each for each in alike if not editing.depends_on(self.operands, [each]))
            for each in [each for each in (*casts, *repeats) if each not in self.members]:
                self.members[each] = None
                self._pull_all(self._sources(each))
                pending.append(each)

    def _following(self) -> list[Node]:
        """The readers outside it that Inductor computes now, in the graph's order. Some only move a result."""
        computed = self._computed()
        values = (node for node in computed if self.is_whole(node))
        found = (self._traffic.neighbours(node, computed, self._stage, bool(self._products)) for node in values)
        following = {each for neighbours in found for each in neighbours}
        is_padding = nodes.pads_rows if isinstance(self.anchor, Products) else lambda _: False
        return sorted(each for each in following if not (_only_moves(each) or is_padding(each)))

    def _push(self, reader: Node) -> bool:
        """Takes in a norm that starts at `reader`, or else `reader` with the reshapes that lead to it."""
        known = [*self.norms, *self.members]
        for source in (nodes.strip(each, _is_form) for each in reader.all_input_nodes):
            for norm in norms_of(source, through=reader) if source in known or source in self.operands else ():
                if norm.results[0] not in self.norms:
                    return self._can_take(norm) and self._grown_by(norm)
        return self.is_whole(reader) and self._is_known(reader) and self._grown_by(reader)

    def _grown_by(self, addition: Node | Norm) -> bool:
        before = dict(self.members), dict(self.norms), dict(self.operands)
        inside = self._computed()
        if isinstance(addition, Norm):
            self._add_norm(addition)
        else:
            self._absorb_whole(addition)
        new_operands = self.operands.keys() - before[2].keys()
        repeats_a_step = any(
            node in inside and self.is_whole(node) and not _is_form(node)
            for node in self.members.keys() - before[0].keys()
        )
        has_grown = (self.members, self.norms) != before[:2]
        if has_grown and not repeats_a_step and not editing.depends_on(new_operands, filter(self.is_whole, inside)):
            return True
        self.members, self.norms, self.operands = before
        self.sums = {node: total for node, total in self.sums.items() if node in self.members}
        return False

    def _find_quantizer(self, tried: set[Node]) -> bool:
        for forms in self._ends():
            if forms[0] in tried:
                continue
            tried.add(forms[0])
            found = find_quantizer(forms, self.dims)
            if isinstance(found, Quantizer):
                self.quantizer, self.quantized = found, forms[0]
                return True
            self.quantizer_problem = self.quantizer_problem or found
        return False

    def _ends(self) -> Iterator[tuple[Node, ...]]:
        """The values after the anchor that have its shape."""
        if not self._products:
            yield self.anchor.outputs
        yield from (norm.outputs for norm in self.distinct_norms if norm.root > self.anchor.root)
        for node in self.members:
            if node not in self.leading and not _is_form(node) and same_shape(value(node).shape, self.shape):
                yield (node,)


def _only_moves(node: Node) -> bool:
    is_rearranged = nodes.is_contiguous_copy(node) and is_op(operand(node), nodes.aten.permute.default)
    return is_rearranged or is_op(node, nodes.aten.cat.default)


def _is_form(node: Node) -> bool:
    return is_cast(node) or is_op(node, *RESHAPE)


def _only_widens(cast: Node) -> bool:
    return value(cast).dtype == torch.float32 and all(_only_widens(each) for each in readers(cast) if is_cast(each))


def _repeats(node: Node, original: Node) -> bool:
    return node is not original and nodes.same_value(node, original) and value(node).dtype == value(original).dtype
