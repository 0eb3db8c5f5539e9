"""What a kernel must store to take a quantizer's place."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch.fx import Node

from fused_norm.ops.rows import SCALES
from fused_norm.ops.shapes import Size, equal, example_count, hint, is_row_major, symbols
from fused_norm.patterns.nodes import (
    ancestors,
    holds_data,
    is_cast,
    is_read_aside,
    is_tensor,
    is_view,
    readers,
    strip,
    value,
)
from fused_norm.patterns.quant_reader import RecipeReader, Values
from fused_norm.patterns.scale_layout import laid_out
from fused_norm.patterns.terms import Unreadable, read_step, substituted, varies
from fused_norm.program.recipe import (
    AMAX,
    MOST_INPUTS,
    MOST_SCALES,
    TENSOR_AMAX,
    Recipe,
    Term,
    leaves,
    missing_operation,
)


@dataclass(frozen=True)
class Quantizer:
    recipe: Recipe
    sizes: tuple[Size, ...]  # of the groups, which the kernel has as constants
    inputs: tuple[Node, ...]
    replaced: dict[str, list[Node]]  # by the op's outputs; "y" has the unquantized values that are still read
    nodes: dict[Node, None]  # those that nothing needs afterwards, with the replaced ones


def find_quantizer(outputs: Sequence[Node], dims: int) -> Quantizer | str | None:
    """Of the values in `outputs`; or why the one there is cannot be taken. Equal quantizers become one."""
    values = Values(strip(outputs[0], is_cast), dims)
    if not hint(values.width) or not values.count:
        return None
    copies: dict[Recipe, dict[Node, RecipeReader]] = {}
    problems = []
    for codes in values.codes():
        try:
            reader = RecipeReader(values)
            recipe = reader.recipe(codes)
            copies.setdefault(recipe, {})[codes] = reader
        except Unreadable as problem:
            problems.append(problem)
    for recipe in sorted(copies, key=lambda each: -len(copies[each])):
        try:
            return _Stores(values, recipe, copies[recipe]).quantizer(outputs)
        except Unreadable as problem:
            problems.insert(0, problem)
    return f"its quantizer {problems[0]}" if problems else None


class _Store(NamedTuple):
    node: Node
    term: Term
    layout: str


@dataclass
class _Stores:
    values: Values
    recipe: Recipe
    copies: dict[Node, RecipeReader]

    def __post_init__(self) -> None:
        self._terms = {node: term for reader in self.copies.values() for node, term in reader.terms.items()}
        self._sizes = tuple(size for reader in self.copies.values() for size in reader.group_sizes)
        self._fixed_symbols = set().union(*map(symbols, (self.values.width, *self._sizes)))

    def quantizer(self, outputs: Sequence[Node]) -> Quantizer:
        inputs = {name: node for reader in self.copies.values() for name, node in reader.inputs.items()}
        used = sorted(leaf for leaf in self.recipe.leaves() if leaf[0] in ("input", "host"))
        operands = tuple(inputs[leaf[2]] for leaf in used)
        bounds = {*operands, *(node for output in outputs for node in output.all_input_nodes)}

        def absorbed(ends: Collection[Node]) -> dict[Node, None]:
            return ancestors(ends, lambda node: node in bounds or not holds_data(node))

        core = absorbed(self.copies)
        stores, kept = self._read_elsewhere(core)
        scales = list(dict.fromkeys((store.term, store.layout) for store in stores))
        if len(operands) > MOST_INPUTS or len(scales) > MOST_SCALES:
            raise Unreadable(f"reads more than {MOST_INPUTS} scalars or stores more than {MOST_SCALES} kinds of scale")
        if not all(is_row_major(value(codes)) for codes in self.copies):
            raise Unreadable("does not store its codes row by row")

        replaced = {"y": [node for node in outputs if node in kept or node not in core], "codes": list(self.copies)}
        for name, scale in zip(SCALES, scales, strict=False):
            replaced[name] = list(dict.fromkeys(store.node for store in stores if store[1:] == scale))
        nodes = absorbed([*self.copies, *(store.node for store in stores)])
        unneeded = {node: None for node in nodes if node not in kept}
        return Quantizer(self._finished(scales, used), self._sizes, operands, replaced, unneeded)

    def _read_elsewhere(self, core: dict[Node, None]) -> tuple[list[_Store], set[Node]]:
        """Scales that the rest of the graph reads are stored. Anything else it reads is kept, with what that needs."""
        stores, kept, needed = [], set(), []
        for node in core:
            outside = [reader for reader in readers(node) if reader not in core]
            if node not in self.copies and (outside or is_read_aside(node)):
                if self._is_storable(node):
                    stores += self._furthest(node, outside)
                else:
                    needed.append(node)
        while needed:
            if self._is_storable(node := needed.pop()):
                stores.append(self._as_it_is(node))
            elif node not in kept:
                kept.add(node)
                needed += [each for each in node.all_input_nodes if each in core]
        return stores, kept

    def _is_storable(self, node: Node) -> bool:
        term = self._terms.get(node)
        if term is None or missing_operation(term) or term[1] == "bool" or not is_row_major(value(node)):
            return False
        if not leaves(term) <= self.recipe.leaves():
            return False
        if varies(term):
            amax = next(iter(self.copies.values())).group_amax
            return amax is not None and example_count(value(node)) == example_count(value(amax))
        return TENSOR_AMAX in leaves(term) and example_count(value(node)) == 1

    def _as_it_is(self, node: Node) -> _Store:
        return _Store(node, self._terms[node], "rows" if varies(self._terms[node]) else "scalar")

    def _furthest(self, node: Node, following: list[Node]) -> list[_Store]:
        """Takes in what the graph goes on to do to a scale, unless that means storing it in too many forms."""
        own = self._as_it_is(node)

        def is_view_of_own(store: _Store) -> bool:
            return store[1:] == own[1:] and strip(store.node, is_view) is strip(node, is_view)

        further = [self._through(node, reader) for reader in following]
        further = [[] if all(map(is_view_of_own, each)) else each for each in further]  # so that they still alias
        stores = [store for each in further for store in each]
        stores += [] if stores and all(further) else [own]
        return stores if len({store[1:] for store in stores}) <= MOST_SCALES else [own]

    def _through(self, node: Node, reader: Node) -> list[_Store]:
        if not is_tensor(reader):
            return []
        term, groups = self._terms[node], hint(self.values.width) // self.recipe.group
        if varies(term) and (found := laid_out(node, reader, groups, self._fixed_symbols)):
            return [_Store(found[0], term, found[1])]
        try:
            self._terms[reader] = self._read_known(reader)
        except Unreadable:
            return []
        return self._furthest(reader, readers(reader)) if self._is_storable(reader) else []

    def _read_known(self, node: Node) -> Term:
        return self._terms.get(node) or read_step(node, self._read_known)

    def _finished(self, scales: list[tuple[Term, str]], inputs: list[Term]) -> Recipe:
        replacements = {leaf: (*leaf[:2], index) for index, leaf in enumerate(inputs)}
        source = value(self.values.source)
        if AMAX not in self.recipe.leaves() and equal(source.numel(), self.values.width):
            replacements[TENSOR_AMAX] = AMAX  # a single row needs no second stage
        return replace(
            self.recipe,
            factor=substituted(self.recipe.factor, replacements),
            scales=tuple((substituted(term, replacements), layout) for term, layout in scales),
        )
