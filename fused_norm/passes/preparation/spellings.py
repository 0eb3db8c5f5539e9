"""Spells out two steps around a norm that hide pointwise work: a convolution's bias, and RoPE in complex numbers."""

import torch
from torch.fx import Node

from fused_norm.ops.shapes import equal, is_row_major
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import RESHAPE, aten, is_cast, is_op, is_tensor, operand, sole_reader, value
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing

_CHANNELS_LAST = [0, 2, 3, 1]


def add_bias_apart(norm: Norm) -> None:
    """Where it normalises a convolution's channels. On a GPU, Inductor also adds that bias in the norm's kernel."""
    rows = nodes.strip(norm.input)
    if not is_op(rows, aten.permute.default) or list(operand(rows, 1)) != _CHANNELS_LAST:
        return
    convolution = operand(rows)
    if not is_op(convolution, aten.convolution.default) or sole_reader(convolution) is not rows:
        return
    if (bias := operand(convolution, 2)) is None or not equal(value(rows).stride(-1), 1):
        return
    convolution.update_arg(2, None)
    with rows.graph.inserting_before(rows):
        biased = editing.call(aten.add.Tensor, editing.call_like(rows, rows.args), bias)
        editing.substitute([rows], biased)
    editing.erase_unused([rows])


def rotate_in_real_numbers(norm: Norm) -> None:
    """Inductor calls a library for a complex product, with its operand and its result in memory."""
    pairs = norm.outputs[0] if len(norm.outputs) == 1 else None
    while pairs and (is_cast(step := sole_reader(pairs)) or is_op(step, aten.permute.default, *RESHAPE)):
        pairs = step
    if not (pairs and is_op(heads := sole_reader(pairs), aten.view_as_complex.default)):
        return
    if not is_op(product := sole_reader(heads), aten.mul.Tensor):
        return
    if not is_op(result := sole_reader(product), aten.view_as_real.default) or not is_row_major(value(result)):
        return
    table = operand(product, operand(product) is heads)
    is_plain = is_tensor(table) and table is not heads and not value(table).is_conj()
    if not is_plain or {value(each).dtype for each in (heads, table)} != {torch.complex64}:
        return
    with result.graph.inserting_before(product):
        (a, b), (cos, sin) = _components(pairs), _components(editing.call(aten.view_as_real.default, table))
        products = (editing.call(aten.mul.Tensor, *each) for each in ((a, cos), (b, sin), (b, cos), (a, sin)))
        sums = [editing.call(op, next(products), next(products)) for op in (aten.sub.Tensor, aten.add.Tensor)]
        halves = [editing.call(aten.unsqueeze.default, each, -1) for each in sums]
        editing.substitute([result], editing.joined(halves, -1))
    editing.erase_unused([result, product, heads])


def _components(pairs: Node) -> list[Node]:
    return [editing.call(aten.select.int, pairs, -1, index) for index in range(2)]
