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


def draw_masks(graph: Graph) -> None:
    for mask in graph.find_nodes(op="call_function", target=aten.gt.Scalar):
        uniform, probability = nodes.strip(operand(mask)), constant(operand(mask, 1))
        if _is_uniform(uniform) and _RAREST <= (probability or 0) <= 1 - _RAREST and is_row_major(value(mask)):
            shape, seed = uniform.args[:2]
            steps = [seed, uniform, *nodes.path(uniform, mask)]
            if all(map(nodes.sole_reader, steps[:-1])):
                with graph.inserting_before(mask):
                    arguments = *seed.args, shape, probability
                    outputs = editing.call_ours(dropout_mask, DropoutMaskCall, arguments, {}, mask, [mask])
                    editing.substitute([mask], outputs["mask"])
                editing.erase_unused(steps)


def _is_uniform(node: Node) -> bool:
    is_random = op_name(node) == "inductor_random" and operand(node, 2) == "rand" and not node.kwargs.get("offset")
    return is_random and op_name(operand(node, 1)) == "inductor_lookup_seed"
