"""Finds the gradient of a head's logits, and shows that a forward can compute it but for one factor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from torch.fx import Node

from fused_norm.compat.training import gradients
from fused_norm.ops.shapes import k_major
from fused_norm.patterns import nodes
from fused_norm.patterns.gradient import is_total
from fused_norm.patterns.nodes import ADD, DIV, MUL, SUB, aten, is_cast, is_op, is_view, operand, value
from fused_norm.patterns.scalars import constant
from fused_norm.planning import editing
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.region_program import Unfit
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class HeadGradient:
    matrix: Node
    results: dict[str, Node]  # those of "da", "dweight" and "dbias" that the graph computes from it

    @classmethod
    def of(cls, matrix: Node, linear: Linear) -> Self:
        """Raises `Unfit` if anything else reads it."""
        results: dict[str, Node] = {}
        for reader in (
            each for user in _data_users(matrix) for each in (_data_users(user) if _is_transposed(user) else [user])
        ):
            name = _name_of(reader, matrix, linear)
            if name is None or name in results:
                raise Unfit(Cause.DEPENDENCY("more than the head reads the logits' gradient"))
            results[name] = reader
        return cls(matrix, results)

    def factor(self, inputs: Sequence[Node], product: Node) -> tuple[Node, list[Node]]:
        """The earliest single number of which it is a multiple, and the steps from there to those of its `inputs`."""
        dependent = gradients(self.matrix.graph)
        for number in sorted(nodes.ancestors([self.matrix], lambda node: node not in dependent)):
            if not (nodes.is_tensor(number) and value(number).ndim == 0):
                continue

            def is_given(node: Node, number: Node = number) -> bool:
                return node is number or node not in dependent

            steps = sorted(nodes.ancestors(inputs, is_given))
            known = [
                each
                for each in (*inputs, *(each for step in steps for each in step.all_input_nodes))
                if each not in dependent
            ]
            is_multiple = all(_is_linear(each, dependent) for each in nodes.ancestors([self.matrix], is_given))
            if is_multiple and not editing.depends_on(known, [product]):
                return number, steps
        raise Unfit(Cause.DEPENDENCY("only the backward knows how each row counts"))


def _data_users(node: Node) -> list[Node]:
    return [user for user in node.users if nodes.reads_data(user) or user.op == "output"]


def _is_transposed(node: Node, source: Node | None = None) -> bool:
    return is_op(node, aten.permute.default) and list(operand(node, 1)) == [1, 0] and source in (None, operand(node))


def _name_of(reader: Node, matrix: Node, linear: Linear) -> str | None:
    if is_total(reader) and operand(reader) is matrix:
        return "dbias"
    if not is_op(reader, aten.mm.default):
        return None
    left, right = (operand(reader, index) for index in range(2))
    if left is matrix and (_is_transposed(right, linear.weight) or _is_transposed(linear.weight, right)):
        return "da"
    is_tall = _is_transposed(left, matrix) and right is linear.a
    is_wide = _is_transposed(left, linear.a) and right is matrix
    return "dweight" if (is_tall if k_major(value(linear.weight)) else is_wide) else None


def _is_linear(node: Node, dependent: Collection[Node]) -> bool:
    """In its dependent operands. A custom backward need not be."""
    places = [index for index, each in enumerate(node.args) if isinstance(each, Node) and each in dependent]
    if is_op(node, aten.where.self):
        return 0 not in places and all(index in places or constant(operand(node, index)) == 0 for index in (1, 2))
    if is_op(node, *MUL, *ADD, *SUB):
        return len(places) == (1 if is_op(node, *MUL) else 2)
    keeps_terms = (
        is_cast(node) or is_view(node) or is_op(node, *DIV, aten.neg.default, aten.clone.default, aten.sum.dim_IntList)
    )
    return keeps_terms and places == [0]
