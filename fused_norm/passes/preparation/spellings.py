"""Respells what stands between a norm and its neighbours: permutations, and RoPE in complex numbers."""

import torch
from torch.fx import Graph, Node, map_arg

from fused_norm.ops.shapes import equal, is_row_major, row_order
from fused_norm.patterns import nodes
from fused_norm.patterns.attention import is_attention
from fused_norm.patterns.nodes import (
    RESHAPE,
    aten,
    is_cast,
    is_contiguous_copy,
    is_op,
    is_tensor,
    is_view,
    operand,
    sole_reader,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.pointwise import functions_of
from fused_norm.planning import editing
from fused_norm.planning.traffic import is_read_from_memory

_LONGEST_WAY = 40  # steps from RoPE through a cache to the end of attention


def permute_last(norm: Norm) -> None:
    """Where an activation follows its result with the channels first again, as between convolutions."""
    permuted = sole_reader(norm.outputs[0]) if len(norm.outputs) == 1 else None
    if not is_op(permuted, aten.permute.default) or not (steps := _pointwise_function_of(permuted)):
        return
    copies = {permuted: operand(permuted)}
    with permuted.graph.inserting_before(steps[-1]):
        for step in steps:
            copies[step] = editing.call_like(step, map_arg(step.args, copies.__getitem__))
        editing.substitute(steps[-1:], editing.call_like(permuted, (copies[steps[-1]], *permuted.args[1:])))
    editing.erase_unused([permuted, *steps])


def copy_last(norm: Norm) -> None:
    """PyTorch's LayerNorm starts with a contiguous copy of permuted heads, and its RMSNorm ends with one.

    Our kernel can change their order as it stores.
    """
    if not norm.dims == len(norm.outputs) == 1:
        return
    copies = [each for each in (norm.input, sole_reader(norm.outputs[0])) if is_contiguous_copy(each)]
    if not copies or not _has_permuted_rows(operand(copy := copies[0])):
        return
    last = norm.outputs[0] if copy is norm.input else sole_reader(copy)
    if not last or not (copy is norm.input or is_cast(last)):
        return
    site = nodes.between([each for each in (copy, norm.weight, norm.bias, norm.eps.factor) if each], [last])
    steps = sorted(step for step in site if editing.depends_on([step], [copy]))
    reader = sole_reader(last)
    stored = reader if is_op(reader, aten.cat.default) and is_row_major(value(reader)) else last
    if any(map(is_view, steps)) or nodes.read_outside([copy, *steps[:-1]], site):
        return
    if not is_read_from_memory(stored):
        return
    copy.replace_all_uses_with(operand(copy))
    editing.evaluate_again(steps)
    if stored is last:
        with copy.graph.inserting_before(last.next):
            editing.substitute([last], editing.contiguous(last))
    editing.erase_unused([copy])


def _has_permuted_rows(node: Node) -> bool:
    heads = value(node)
    return equal(heads.stride(-1), 1) and row_order(heads, 0) != list(range(heads.ndim))


def _pointwise_function_of(x: Node) -> list[Node]:
    """Steps that read nothing else, and end in one value of its dtype which has to be stored."""
    steps = next((each for each in functions_of(x) if is_read_from_memory(each[-1])), [])
    if nodes.is_returned(x) or any(step.kwargs or not set(step.all_input_nodes) <= {x, *steps} for step in steps):
        return []
    return steps if steps and value(steps[-1]).dtype == value(x).dtype else []


def rotate_in_real_numbers(graph: Graph, norms: list[Norm]) -> None:
    """Inductor calls a library for a complex product, with its operand and its result in memory."""
    results = {nodes.strip(norm.outputs[0], _only_rearranges) for norm in norms if len(norm.outputs) == 1}
    for heads in graph.find_nodes(op="call_function", target=aten.view_as_complex.default):
        if nodes.strip(operand(heads), _only_rearranges) in results or _leads_to_attention(heads):
            _rotate_in_real_numbers(operand(heads), heads)


def _only_rearranges(node: Node) -> bool:
    return (is_cast(node) or is_op(node, aten.permute.default, *RESHAPE)) and sole_reader(operand(node)) is node


def _leads_to_attention(node: Node | None) -> bool:
    for _ in range(_LONGEST_WAY):
        node = node and next(iter(nodes.readers(node)), None)
        if node and is_attention(node):
            return True
    return False


def _rotate_in_real_numbers(pairs: Node, heads: Node) -> None:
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
