"""Has Inductor store a norm's input row by row, where that is computed from a transposed tensor.

Inductor transposes well in a pointwise kernel and badly in a reduction, so the two kernels are quicker than its one.
"""

from collections.abc import Sequence

from torch.fx import Graph, Node

from fused_norm.ops.placing import stored
from fused_norm.ops.shapes import equal, hint, is_row_major
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import aten, is_contiguous_copy, is_op, is_pointwise, is_view, operand, value
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing
from fused_norm.planning.traffic import Traffic

_FEWEST_ELEMENTS = 2**20  # with fewer, the second launch costs more than it saves


def store_transposed_inputs(graph: Graph, norms: Sequence[Norm]) -> None:
    seen, traffic = {y for norm in norms for y in norm.outputs}, Traffic(graph)
    for norm in norms:
        if norm.dims != 1 or not norm.input.users or not is_row_major(value(norm.input)):
            continue
        start = nodes.strip(norm.input, lambda each: nodes.is_widening(each) or is_contiguous_copy(each))
        sources = _transposed_sources(start, seen, traffic)
        if not _takes_rows_alone(start, norm.input):
            continue
        is_large = (hint(value(start).numel()) or 0) >= _FEWEST_ELEMENTS
        if is_view(start) and _has_channels_last(start) and (is_large or not sources):
            if sources or operand(nodes.strip(start, is_view), 2):
                _store_without_bias(start, norm.input)
        elif is_large and sources and not any(map(_may_turn_channels_last, sources)):
            _store(start, norm.input)


def _transposed_sources(start: Node, seen: set[Node], traffic: Traffic) -> list[Node]:
    """Those that no earlier norm has read, and that Inductor would read in this one's kernel."""
    pending, found, count = [start], [], hint(value(start).numel()) or 0
    while pending:
        if (node := pending.pop()) in seen or not nodes.is_tensor(node) or 2 * (hint(value(node).numel()) or 0) < count:
            continue
        seen.add(node)
        if not _crosses(node) and traffic.is_read_earlier(node, traffic.stage(start)):
            continue
        if is_pointwise(node) or is_op(node, aten.cat.default) or (is_op(node, *nodes.RESHAPE) and not _crosses(node)):
            pending += node.all_input_nodes
        elif _crosses(node):
            found.append(node)
    return found


def _crosses(node: Node) -> bool:
    """Whether its rows run across memory."""
    tensor = value(node)
    return tensor.ndim > 1 and hint(tensor.shape[-1]) != 1 and hint(tensor.stride(-1)) not in (0, 1)


def _may_turn_channels_last(view: Node) -> bool:
    """Inductor may change a 2-D convolution's layout, and then a copy is wasted. The first is worth the risk."""
    source = nodes.strip(view, is_view)
    is_image = is_op(source, aten.convolution.default) and value(source).ndim == 4
    return is_image and source is not min(source.graph.find_nodes(op="call_function", target=source.target))


def _has_channels_last(view: Node) -> bool:
    """Whether it is the one view of a convolution, and each of its rows has all the channels."""
    source = nodes.strip(view, is_view)
    steps = source, *nodes.path(source, view)[:-1]
    if not is_op(source, aten.convolution.default) or not all(map(nodes.sole_reader, steps)):
        return False
    rows, image = value(view), value(source)
    are_channels = equal(rows.shape[-1], image.shape[1]) and equal(rows.stride(-1), image.stride(1))
    has_same_elements = rows.dtype == image.dtype and equal(rows.numel(), image.numel())
    return are_channels and has_same_elements and (_crosses(view) or is_row_major(rows))


def _store_without_bias(view: Node, x: Node) -> None:
    """Then nothing is copied if the convolution turns out channels-last. On a GPU its bias is added apart anyway."""
    convolution = nodes.strip(view, is_view)
    bias = operand(convolution, 2)
    convolution.update_arg(2, None)
    with view.graph.inserting_before(view):
        rows = editing.call_like(view, view.args)
        rows = editing.call(stored, rows) if _crosses(view) else rows
        _replace(view, editing.call(aten.add.Tensor, rows, bias) if bias else rows, x)


def _store(start: Node, x: Node) -> None:
    """Ahead of any reshapes, so that other readers share what is stored."""
    start = nodes.strip(start, lambda each: is_op(each, *nodes.RESHAPE) and is_row_major(value(operand(each))))
    if start is x and nodes.is_cast(cast := nodes.sole_reader(x)) and value(cast).itemsize < value(x).itemsize:
        start = x = cast
    with start.graph.inserting_before(min(start.users)):
        _replace(start, editing.call(stored, start), x)


def _takes_rows_alone(start: Node, x: Node) -> bool:
    """Whether no reader would notice if it were contiguous. It leads to the norm's input `x` by casts and copies."""
    steps = start, *nodes.path(start, x)
    if is_view(start) and nodes.is_returned_through_views(start):
        return False
    shared = (each for each in steps if not is_row_major(value(each)) and not nodes.sole_reader(each))
    copies = (reader for each in shared for reader in nodes.readers(each))
    # Inductor drops the copies of what is stored, and two that are returned would then alias.
    return all(is_contiguous_copy(each) and not nodes.is_returned_through_views(each) for each in copies)


def _replace(start: Node, rows: Node, x: Node) -> None:
    forms = nodes.path(start, x)
    editing.substitute([start], rows)
    editing.erase_unused([start])
    editing.evaluate_again(forms)
    for copy in filter(is_contiguous_copy, forms):
        if not nodes.is_returned_through_views(copy):
            editing.substitute([copy], operand(copy))
            editing.erase_unused([copy])
