"""Reads what stands under a root, walking towards the graph's inputs: `sum((x - mean)^2) / divisor + eps`."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_norm.ops.shapes import equal, hint, same_shape, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import ADD, DIV, MUL, SUB, argument, aten, is_op, is_tensor, operand, strip, value
from fused_norm.patterns.scalars import Scalar, constant, scalar
from fused_norm.reasons import Cause

IN_FLOAT64 = Cause.DTYPE("it computes in float64, and the kernels take float16, bfloat16 and float32")
_LONGEST_CHAIN = 10


@dataclass(frozen=True)
class Moment:
    """`sum(f(input), axes) / divisor`, plus `eps` or at least `eps`."""

    input: Node
    axes: tuple[int, ...]
    divisor: float
    centered: bool = False
    eps: Scalar = Scalar(0.0)  # noqa: RUF009 (frozen)
    eps_is_floor: bool = False
    is_offset: bool = False  # something was added or clamped, if only zero
    difference: str | None = None  # the first thing seen that a norm does not do

    @property
    def width(self) -> int:
        return math.prod(hint(value(self.input).shape[axis]) or 0 for axis in self.axes)

    @property
    def known_sizes(self) -> dict[Any, int]:
        """The expressions of the sizes that fusing would specialise, with their values."""
        sizes: list[Any] = [value(self.input).shape[axis] for axis in self.axes]
        return {size.node.expr: hint(size) for size in sizes if symbols(size) and hint(size) is not None}

    def differing(self, difference: str) -> "Moment":
        return replace(self, difference=self.difference or difference)

    def floored(self, floor: Scalar | None) -> "Moment":
        if floor is None or floor.number < 0 or self.eps:
            return self.differing("it clamps the statistic in a way that the kernel cannot")
        return replace(self, eps=floor, eps_is_floor=bool(floor), is_offset=True)  # squares are at least zero anyway

    def is_per_row(self, node: Node) -> bool:
        """Whether `node` broadcasts against the input as one value a row."""
        shape, own = value(self.input).shape, value(node).shape
        padded = (*[1] * (len(shape) - len(own)), *own)
        return len(padded) == len(shape) and all(
            equal(size, 1 if axis in self.axes else shape[axis]) for axis, size in enumerate(padded)
        )

    def fits_float32(self, gain: float = 1.0) -> bool:
        """Whether eps and the scale stay normal numbers, once `gain` has moved under the root with them."""
        limits, numbers = torch.finfo(torch.float32), (self.eps.number / gain / gain, self.divisor * gain * gain)
        return all(number == 0 or limits.tiny <= abs(number) <= 1 / limits.tiny for number in numbers)

    def divides_by_width(self, gain: float = 1.0) -> bool:
        return gain > 0 and math.isclose(self.divisor * gain * gain, self.width, rel_tol=5e-7)


def match_moment(node: Node) -> Moment | None:
    moment = _match_reduction(node)
    if moment is None:
        return None
    if not moment.centered:
        squared, difference = _base_of_square(moment.input)
        if squared is None:
            return None
        moment = replace(moment, input=squared)
        if difference:
            moment = moment.differing(difference)
    if centering := match_centering(moment.input, moment.axes):
        moment = replace(moment, input=centering[0], centered=True)
    moment = replace(moment, input=strip(moment.input))

    rank = value(moment.input).ndim
    if moment.axes != tuple(range(rank - len(moment.axes), rank)):
        return moment.differing(f"it reduces over axes {list(moment.axes)} of {rank}, not over the last ones")
    if any(hint(value(moment.input).shape[axis]) is None for axis in moment.axes):
        return moment.differing(Cause.DYNAMIC_SIZE("its width depends on data"))
    return moment


def match_centering(node: Node, axes: tuple[int, ...]) -> tuple[Node, Node] | None:
    """`(x, mean)` where `node` is `x - mean(x, axes)`."""
    node = strip(node)
    if not (is_op(node, *SUB) and not node.kwargs and is_tensor(operand(node, 1))):
        return None
    x, mean = operand(node), operand(node, 1)
    found = _match_mean(mean)
    if found and found.axes == axes and found.is_per_row(mean) and nodes.same_or_copied(x, found.input):
        return found.input, mean
    return None


def lower_clamp(node: Node) -> Any:
    """The bound, where `node` clamps its first operand from below only."""
    if is_op(node, aten.clamp_min.default, aten.clamp_min.Tensor, aten.maximum.default):
        return operand(node, 1)
    if is_op(node, aten.clamp.default) and argument(node, 2, "max") is None:
        return argument(node, 1, "min")
    return None


def _match_mean(node: Any) -> Moment | None:
    found = _match_reduction(node)
    is_mean = found and found.divides_by_width() and not (found.centered or found.is_offset or found.difference)
    return found if is_mean else None


def _match_difference_of_means(node: Node) -> Moment | None:
    """The variance, written as `mean(x^2) - mean(x)^2`."""
    if node.kwargs or not all(is_tensor(arg) and same_shape(value(arg).shape, value(node).shape) for arg in node.args):
        return None
    squared_mean, difference = _base_of_square(operand(node, 1))
    if squared_mean is None or difference:
        return None
    mean, mean_square = _match_mean(squared_mean), _match_mean(operand(node))
    if not mean or not mean_square or mean.axes != mean_square.axes:
        return None
    x, difference = _base_of_square(mean_square.input)
    return replace(mean, centered=True) if x and not difference and nodes.same_value(x, mean.input) else None


def _base_of_square(node: Node) -> tuple[Node | None, str | None]:
    node = strip(node, nodes.is_float_cast)
    if is_op(node, *MUL) and nodes.same_value(operand(node), operand(node, 1)):
        return operand(node), None
    if is_op(node, aten.abs.default):
        return operand(node), "it averages magnitudes, not squares"
    if not is_op(node, aten.pow.Tensor_Scalar):
        return None, None
    base, power = node.args
    if power != 2:
        return operand(node), f"it raises to the power {power}, not 2"
    if is_op(strip(base), aten.abs.default) and not value(operand(strip(base))).is_complex():
        return operand(strip(base)), None
    return operand(node), None


def _match_reduction(node: Any, budget: int = _LONGEST_CHAIN) -> Moment | None:
    if not budget or not is_tensor(node):
        return None
    moment = _match_leaf(node) or _match_step(node, budget - 1)
    return moment.differing(IN_FLOAT64) if moment and value(node).dtype == torch.float64 else moment


def _match_leaf(node: Node) -> Moment | None:
    is_variance = is_op(node, aten.var.correction)
    if is_op(node, operator.getitem) and is_op(operand(node), aten.var_mean.correction):
        node, is_variance = operand(node), operand(node, 1) == 0
    elif not (is_variance or is_op(node, aten.mean.dim, aten.mean.default, aten.sum.dim_IntList, aten.sum.default)):
        return None
    x = operand(node)
    rank = value(x).ndim
    summed_as: Any = node.kwargs.get("dtype") or value(x).dtype
    if rank == 0 or not (value(x).is_floating_point() and summed_as.is_floating_point):
        return None
    axes = tuple(sorted(axis % rank for axis in argument(node, 1, "dim") or range(rank)))
    moment = Moment(x, axes, divisor=1.0, centered=is_variance)
    if is_op(node, aten.sum.dim_IntList, aten.sum.default):
        return moment
    correction = argument(node, 2, "correction") if is_variance else 0
    correction = 1.0 if correction is None else constant(correction)
    return None if correction is None else replace(moment, divisor=moment.width - correction)


def _match_step(node: Node, budget: int) -> Moment | None:
    if nodes.is_float_cast(node) or is_op(node, *nodes.RESHAPE_LIKE):
        return _match_reduction(operand(node), budget)
    if getattr(node.target, "namespace", None) == "_c10d_functional":
        moment = _match_reduction(operand(node), budget)
        return moment and moment.differing(
            Cause.SHARDED("its width is sharded: a collective combines its statistic across devices")
        )
    if is_op(node, *SUB):
        return _match_difference_of_means(node)
    if (bound := lower_clamp(node)) is not None:
        moment = _match_reduction(operand(node), budget)
        return moment and moment.floored(scalar(bound))
    if not is_op(node, *ADD, *MUL, *DIV) or node.kwargs or len(node.args) != 2:
        return None
    for inner, other in [node.args] if is_op(node, *DIV) else [node.args, node.args[::-1]]:
        if moment := _match_reduction(inner, budget):
            return _shifted(moment, other) if is_op(node, *ADD) else _scaled(moment, other, is_op(node, *DIV))
    return None


def _shifted(moment: Moment, term: Any) -> Moment:
    eps = scalar(term, moment.known_sizes)
    if eps is None:
        return moment.differing("its eps is a tensor, not a Python number")
    if moment.eps_is_floor or (moment.eps and (moment.eps.factor or eps.factor)):
        return moment.differing("it has more than one eps")
    return replace(moment, eps=Scalar(moment.eps.number + eps.number, eps.factor), is_offset=True)


def _scaled(moment: Moment, factor: Any, divides: bool) -> Moment:
    number = constant(factor, moment.known_sizes)
    if number is None or number <= 0:
        return moment.differing("it scales the statistic by something other than a positive constant")
    number = 1 / number if divides else number
    return replace(moment, divisor=moment.divisor / number, eps=moment.eps * number)
