"""Draws each dropout's mask in a launch of its own, after which a program reads it like any other operand.

Inductor spends a whole Philox on each element, and ours an eighth. Every mask is taken, whatever its size and whatever
fuses: a reentrant checkpoint runs two graphs that are compiled apart, and their masks must agree.
"""

from torch.fx import Graph, Node

from fused_norm.ops.dropout import DropoutMaskCall, dropout_mask
from fused_norm.ops.shapes import is_row_major
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import aten, op_name, operand, value
from fused_norm.patterns.scalars import constant
from fused_norm.planning import editing

_RAREST = 2**-10  # for either outcome, so that 16 bits give its probability to within 1%


def undrawn_masks(graph: Graph) -> list[Node]:
    return list(filter(_is_a_mask, graph.find_nodes(op="call_function", target=aten.gt.Scalar)))


def draw(mask: Node) -> None:
    steps = _steps_to(mask)
    arguments = *steps[0].args, operand(steps[1]), constant(operand(mask, 1))
    with mask.graph.inserting_before(mask):
        editing.substitute(
            [mask], editing.call_ours(dropout_mask, DropoutMaskCall, arguments, {}, mask, [mask])["mask"]
        )
    editing.erase_unused(steps)


def _is_a_mask(node: Node) -> bool:
    is_likely = _RAREST <= (constant(operand(node, 1)) or 0) <= 1 - _RAREST
    is_drawn = is_likely and _is_uniform(nodes.strip(operand(node))) and is_row_major(value(node))
    return is_drawn and all(map(nodes.sole_reader, _steps_to(node)[:-1]))


def _steps_to(mask: Node) -> list[Node]:
    """From its seed."""
    uniform = nodes.strip(operand(mask))
    return [operand(uniform, 1), uniform, *nodes.path(uniform, mask)]


def _is_uniform(node: Node) -> bool:
    is_random = op_name(node) == "inductor_random" and operand(node, 2) == "rand" and not node.kwargs.get("offset")
    return is_random and op_name(operand(node, 1)) == "inductor_lookup_seed"
