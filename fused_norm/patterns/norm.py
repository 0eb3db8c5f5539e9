"""Recognises norms by meaning: from a root, back to the moment under it and on to the product that it scales.

Recognition leaves the graph as it is. Rules see only `Norm`, however the model spelled it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_norm import config
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import equal, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.moment import IN_FLOAT64, Moment, lower_clamp, match_centering, match_moment
from fused_norm.patterns.nodes import ADD, DIV, MUL, aten, is_cast, is_op, is_tensor, operand, readers, strip, value
from fused_norm.patterns.scalars import Scalar, constant

_LONGEST_CHAIN = 16
_AFTER_A_ROOT = *MUL, *DIV, aten.reciprocal.default, aten.expand.default, aten.unsqueeze.default


@dataclass(frozen=True)
class Norm:
    """`(input - mean) * rsqrt(moment + eps) * (weight + weight_offset) + bias` over the last `dims` dimensions."""

    root: Node
    input: Node
    dims: int
    centered: bool
    eps: Scalar
    eps_is_floor: bool
    outputs: tuple[Node, ...]  # equal in value and dtype; none for a statistic alone
    rstds: tuple[Node, ...]  # the nodes that hold the statistics in fp32
    means: tuple[Node, ...]
    weight: Node | None = None
    weight_offset: float = 0.0
    bias: Node | None = None
    moment_scale: float | None = None  # in place of 1 / width

    @property
    def kind(self) -> str:
        if not self.outputs:
            return "statistic"
        return "layer_norm" if self.centered else "l2_norm" if self.moment_scale else "rms_norm"

    @property
    def results(self) -> tuple[Node, ...]:
        return self.outputs or self.rstds

    def still_read(self) -> "Norm":
        """After GEMMs that read several casts of it have joined in one launch, which reads one."""
        return replace(self, outputs=tuple(filter(readers, self.outputs)))


@dataclass(frozen=True)
class NearMiss:
    difference: str


def root_power(node: Node) -> float | None:
    if is_op(node, aten.rsqrt.default):
        return -0.5
    if is_op(node, aten.sqrt.default):
        return 0.5
    if is_op(node, aten.pow.Tensor_Scalar) and operand(node, 1) in (0.5, -0.5):
        return operand(node, 1)
    return None


def recognise(root: Node) -> Norm | NearMiss | None:
    """`None` where the root has nothing to do with a norm."""
    power = root_power(root)
    if power is None or (moment := match_moment(operand(root))) is None:
        return None
    nearest = None
    for product in _Product(root, moment, inverse=power < 0).continuations():
        if product.is_norm:
            return with_affine(product.as_norm(root), moment)
        if product.inverse and (nearest is None or product.progress > nearest.progress):
            nearest = product
    return NearMiss(nearest.shortfall) if nearest else None


def norm_ending_at(node: Node) -> Norm | None:
    """The norm whose output `node` is, up to casts."""
    last = strip(node)
    before_a_bias = last.all_input_nodes if is_op(last, *ADD) else [node]
    norms = (norm for each in before_a_bias for norm in norms_among_factors(each))
    return next((norm for norm in norms if set(map(strip, norm.outputs)) == {last}), None)


def norms_of(x: Node, through: Node) -> Iterator[Norm]:
    """Those whose statistic or result is computed by way of `through`, which reads `x`."""
    pending, seen = [through], {through}
    for _ in range(_LONGEST_CHAIN):
        for root in filter(root_power, pending):
            if (norm := _any_norm(root)) and strip(norm.input, _is_form) is x:
                yield norm
        steps = (each for each in pending if nodes.is_pointwise(each) or nodes.is_view(each) or _reduces(each))
        following = dict.fromkeys(reader for step in steps for reader in readers(step) if reader not in seen)
        pending = [each for each in following if not _continues_a_stream(each)]
        seen.update(pending)


def _continues_a_stream(node: Node) -> bool:
    return is_op(node, *ADD) and sum(not nodes.is_small(each) for each in node.all_input_nodes) == 2


def _is_form(node: Node) -> bool:
    return is_cast(node) or is_op(node, *nodes.RESHAPE)


def _reduces(node: Node) -> bool:
    return nodes.op_name(node) in ("mean", "sum", "var", "var_mean")


def norms_among_factors(node: Node) -> Iterator[Norm]:
    pending = [node]
    for _ in range(_LONGEST_CHAIN):
        yield from (norm for root in filter(root_power, pending) if (norm := _any_norm(root)))
        steps = (each for each in pending if is_cast(each) or is_op(each, *_AFTER_A_ROOT) or lower_clamp(each))
        pending = list(dict.fromkeys(source for step in steps for source in step.all_input_nodes))


def _any_norm(root: Node) -> Norm | None:
    found = recognise(root)
    return recognise_l2(root) if isinstance(found, NearMiss) else found


def recognise_l2(root: Node) -> Norm | None:
    """`input * rsqrt(sum(input^2) + eps)`. Only for a near miss: a later factor can make an RMSNorm of it."""
    if (moment := match_moment(operand(root))) is None or moment.centered:
        return None
    for product in _Product(root, moment, inverse=root_power(root) == -0.5).continuations():
        if product.scales_input and math.isclose(product.moment.divisor * product.gain**2, 1) and product.gain > 0:
            return with_affine(replace(product.as_norm(root), moment_scale=1.0), moment)
    return None


def recognise_statistic(root: Node) -> Norm | None:
    """`rsqrt(scale * sum(input^2) + eps)` over the last dimension, whatever is done with it."""
    moment, rstd = match_moment(operand(root)), root
    if moment is None or moment.difference or moment.centered or len(moment.axes) != 1 or not moment.fits_float32():
        return None
    if root_power(root) == 0.5:
        if not is_op(inverse := nodes.sole_reader(root), aten.reciprocal.default):
            return None
        rstd = inverse
    leading = value(moment.input).shape[:-1]
    if not any(same_shape(value(rstd).shape, shape) for shape in (leading, (*leading, 1))):
        return None
    scale = 1 / moment.divisor
    return Norm(root, moment.input, 1, False, moment.eps, moment.eps_is_floor, (), (rstd,), (), moment_scale=scale)


@dataclass(frozen=True)
class _Product:
    """`node` is `gain * sqrt(moment)` or, if `inverse`, `gain / sqrt(moment) [* input] [* weight]`."""

    node: Node
    moment: Moment
    inverse: bool
    gain: float = 1.0
    has_input: bool = False
    weight: tuple[Node, float] | None = None
    mean: Node | None = None
    statistics: tuple[tuple[Node, float], ...] = ()  # the nodes so far that are `gain / sqrt(moment)`, with their gains

    @property
    def is_statistic(self) -> bool:
        return not self.has_input and self.weight is None

    @property
    def scales_input(self) -> bool:
        moment = self.moment
        if moment.difference or not self.has_input or not moment.fits_float32(self.gain):
            return False
        return same_shape(value(self.node).shape, value(moment.input).shape)

    @property
    def is_norm(self) -> bool:
        return self.moment.divides_by_width(self.gain) and self.scales_input

    @property
    def progress(self) -> tuple[bool, bool]:
        return self.has_input, self.moment.difference is not None or not self.moment.fits_float32(self.gain)

    @property
    def shortfall(self) -> str:
        moment = self.moment
        if moment.difference:
            return moment.difference
        if not self.has_input:
            return "its statistic does not directly scale the tensor that it was taken from"
        if not moment.fits_float32(self.gain):
            return "its eps or scale leaves float32's range under the root, where the kernels apply it"
        if moment.divides_by_width(self.gain):
            return "it broadcasts its input to a larger shape"
        return f"it divides the sum of squares by {moment.divisor * self.gain**2:g}, not by the width {moment.width}"

    def as_norm(self, root: Node) -> Norm:
        moment = self.moment

        def saved_as_is(node: Node) -> bool:
            shape = value(moment.input).shape
            return value(node).dtype == torch.float32 and value(node).ndim == len(shape) and moment.is_per_row(node)

        weight, weight_offset = self.weight or (None, 0.0)
        return Norm(
            root,
            moment.input,
            len(moment.axes),
            moment.centered,
            moment.eps * self.gain**-2,
            moment.eps_is_floor,
            outputs=(self.node,),
            rstds=tuple(node for node, gain in self.statistics if gain == self.gain and saved_as_is(node)),
            means=(self.mean,) if self.mean and saved_as_is(self.mean) else (),
            weight=weight,
            weight_offset=weight_offset,
        )

    def continuations(self, budget: int = _LONGEST_CHAIN) -> Iterator["_Product"]:
        """This product, then depth first those that extend it."""
        product = self.differing(IN_FLOAT64) if value(self.node).dtype == torch.float64 else self
        if product.inverse and product.is_statistic:
            product = replace(product, statistics=(*product.statistics, (product.node, product.gain)))
        yield product
        if budget and not (product.inverse and product.moment.difference):
            for reader in readers(product.node):
                if is_tensor(reader) and (extended := product._through(reader)):
                    yield from replace(extended, node=reader).continuations(budget - 1)

    def differing(self, difference: str) -> "_Product":
        return replace(self, moment=self.moment.differing(difference))

    def _through(self, reader: Node) -> "_Product | None":
        if nodes.is_float_cast(reader) or (self.is_statistic and self._only_reshapes(reader)):
            return self
        if reader.kwargs and not is_op(reader, aten.clamp.default):
            return None
        others = [arg for arg in reader.args if arg is not self.node]
        if is_op(reader, *MUL) and len(others) == 1:
            return self._times(others[0])
        if is_op(reader, *DIV) and len(others) == 1:
            if operand(reader) is self.node:
                return self._over(others[0])
            return None if self.inverse else self._inverted()._times(others[0])
        if self.inverse:
            return None
        if is_op(reader, aten.reciprocal.default) or (is_op(reader, aten.pow.Tensor_Scalar) and others == [-1]):
            return self._inverted()
        if is_op(reader, *ADD) and len(others) == 1:
            return self if constant(others[0]) == 0 else self.differing("it adds eps outside the root, not under it")
        if operand(reader) is self.node and (bound := lower_clamp(reader)) is not None:
            return replace(self, moment=self.moment.floored(self._floor_under_root(constant(bound))))
        return None

    def _floor_under_root(self, bound: float | None) -> Scalar | None:
        if bound is None or bound < 0 or self.gain <= 0:
            return None
        return Scalar((bound / self.gain) * (bound / self.gain))  # a power would raise on overflow

    def _only_reshapes(self, reader: Node) -> bool:
        if is_op(reader, aten.expand.default):
            return self._is_spread_over_rows(reader)
        return is_op(reader, *nodes.RESHAPE_LIKE) and not is_op(
            strip(self.node, nodes.is_float_cast), aten.expand.default
        )

    def _is_spread_over_rows(self, node: Node) -> bool:
        """One value a row, as it is or expanded to the input's shape."""
        node = strip(node, nodes.is_float_cast)
        if is_op(node, aten.expand.default) and same_shape(value(node).shape, value(self.moment.input).shape):
            node = operand(node)
        return self.moment.is_per_row(node)

    def _inverted(self) -> "_Product":
        return replace(self, inverse=True, gain=1 / self.gain)

    def _over(self, divisor: Any) -> "_Product | None":
        number = constant(divisor, self.moment.known_sizes)
        return replace(self, gain=self.gain / number) if number else None

    def _times(self, factor: Any, depth: int = 3) -> "_Product | None":
        moment = self.moment
        if (number := constant(factor, moment.known_sizes)) is not None:
            return replace(self, gain=self.gain * number) if number else None
        if not self.inverse or not is_tensor(factor):
            return None
        if moment.difference:
            return self
        if self.is_statistic and not self._is_spread_over_rows(self.node):
            return self.differing("its statistic is not broadcast along the rows that it was taken from")
        if not self.has_input:
            centering = match_centering(factor, moment.axes)
            is_plain = nodes.same_or_copied(factor, moment.input)
            is_centered = centering is not None and nodes.same_value(centering[0], moment.input)
            if is_centered if moment.centered else is_plain:
                return replace(self, has_input=True, mean=centering[1] if centering and moment.centered else None)
            if is_plain or is_centered:
                return self.differing("it subtracts the mean in only one of the statistic and the scaled tensor")
        if self.weight is None and (weight := match_weight(factor, moment)):
            return replace(self, weight=weight)
        inner = strip(factor)
        if depth and is_op(inner, *MUL, *DIV) and (partial := self._times(operand(inner), depth - 1)):
            second = operand(inner, 1)
            return partial._times(second, depth - 1) if is_op(inner, *MUL) else partial._over(second)
        return None


def with_affine(norm: Norm, moment: Moment) -> Norm:
    """Takes in the casts, weight and bias that follow, for as long as nothing else reads the value before them."""
    while len(norm.outputs) == 1 and (users := readers(output := norm.outputs[0])):
        if all(is_cast(user) and value(user).dtype == value(users[0]).dtype for user in users):
            norm = replace(norm, outputs=tuple(users))  # autocast casts once for each projection
            continue
        others = [arg for arg in users[0].args if arg is not output]
        if len(users) > 1 or len(others) != 1 or users[0].kwargs or norm.bias:
            break
        if is_op(users[0], *MUL) and not norm.weight and (weight := match_weight(others[0], moment)):
            norm = replace(norm, outputs=(users[0],), weight=weight[0], weight_offset=weight[1])
        elif is_op(users[0], *ADD) and isinstance(others[0], int | float) and others[0] == 0:
            norm = replace(norm, outputs=(users[0],))  # a module's stand-in for no bias
        elif is_op(users[0], *ADD) and (bias := match_vector(others[0], moment)):
            norm = replace(norm, outputs=(users[0],), bias=bias)
        else:
            break
    return norm


def match_weight(arg: Any, moment: Moment) -> tuple[Node, float] | None:
    if (vector := match_vector(arg, moment)) is None:
        return None
    if is_op(vector, *ADD) and not vector.kwargs and len(vector.args) == 2:
        for inner, other in (vector.args, vector.args[::-1]):
            if (offset := constant(other)) is not None and (weight := match_vector(inner, moment)):
                return weight, offset
    return vector, 0.0


def match_vector(arg: Any, moment: Moment) -> Node | None:
    """The tensor behind `arg`, where that has one value a column."""
    if not is_tensor(arg) or value(arg).dtype not in DTYPES:
        return None
    x, vector, dims = value(moment.input), value(arg), len(moment.axes)
    if vector.device != x.device or not dims <= vector.ndim <= x.ndim:
        return None
    if x.ndim > dims and same_shape(vector.shape, x.shape):
        return None  # with a single row, a residual or a gate would pass for a vector
    if not same_shape(vector.shape[-dims:], x.shape[-dims:]) or not all(
        equal(size, 1) for size in vector.shape[:-dims]
    ):
        return None
    source = strip(arg, lambda node: is_cast(node) or is_op(node, *nodes.RESHAPE_LIKE))
    # In a batch of one, a scale for each sample would pass for a weight.
    return None if config.batch_invariant and value(source).ndim > dims else source
