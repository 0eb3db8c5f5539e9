"""Recognises rows that are looked up, and sums of a few rows each, as over the experts of a token."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import equal, hint, symbols
from fused_norm.patterns.nodes import argument, aten, is_op, is_tensor, keeps_rows, operand, sole_reader, value
from fused_norm.patterns.pointwise import Apply, formula_of

_MOST_TERMS = 12  # all their loads wait in registers
_MOST_NODES = 12


class Lookup(NamedTuple):
    table: Node
    indices: Node
    wraps: bool  # a negative index counts from the end


class Terms(NamedTuple):
    """A tensor that gives each term its row, or its number."""

    node: Node
    through: Lookup | None = None  # whose index picks them


class ShortSum(NamedTuple):
    length: int
    term: Any  # a formula with `Terms` in the place of nodes
    nodes: list[Node]
    sources: list[Node]


def lookup_of(node: Node) -> Lookup | None:
    if is_op(node, aten.embedding.default):
        found = Lookup(operand(node), operand(node, 1), wraps=False)
    elif is_op(node, aten.index.Tensor) and len(operand(node, 1)) == 1 and is_tensor(index := operand(node, 1)[0]):
        found = Lookup(operand(node), index, wraps=True)
    else:
        return None
    table, index = value(found.table), value(found.indices)
    is_plain = table.ndim == 2 and table.dtype in DTYPES and index.dtype in (torch.int32, torch.int64)
    return found if is_plain and index.device == table.device else None


def short_sum_of(node: Node) -> ShortSum | None:
    """Over the dimension before the last. It takes in the steps on whole rows that only the sum reads."""
    if not is_op(node, aten.sum.dim_IntList) or argument(node, 2, "keepdim"):
        return None
    terms, dims = value(operand(node)), argument(node, 1, "dim") or ()
    if terms.ndim < 3 or [dim % terms.ndim for dim in dims] != [terms.ndim - 2]:
        return None
    count, width = terms.shape[-2:]
    if symbols(count) or not 2 <= hint(count) <= _MOST_TERMS or {terms.dtype, value(node).dtype} - set(DTYPES):
        return None
    nodes, sources = [node], []

    def read(formula: Any, rows: Any, through: Lookup | None) -> Any:
        """`rows` is how many a tensor has at this point, if it has one for each term."""
        if isinstance(formula, Apply):
            return Apply(formula.op, tuple(read(each, rows, through) for each in formula.arguments))
        if not isinstance(formula, Node):
            return formula
        tensor = value(formula)
        is_whole = tensor.ndim > 1 and equal(tensor.shape[-1], width) and equal(tensor.numel(), rows * width)
        if is_whole and sole_reader(formula) and len(nodes) < _MOST_NODES:
            lookup = None if through else lookup_of(formula)
            inner = lookup.table if lookup else operand(formula) if keeps_rows(formula) else formula_of(formula)
            if inner is not None and not (through and keeps_rows(formula)):
                nodes.append(formula)
                sources.extend([lookup.indices] if lookup else [])
                return read(inner, value(lookup.table).shape[0] if lookup else rows, lookup or through)
        sources.append(formula)
        return Terms(formula, through)

    term = read(operand(node), math.prod(terms.shape[:-1]), None)
    return ShortSum(hint(count), term, nodes, sources)
