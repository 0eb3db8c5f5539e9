"""A matrix product with its bias, and whether our GEMM can take it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self, TypeGuard

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.gemm.candidates import SKINNY_ROWS
from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.kernels.gemm.spec import GEMM_DTYPES, MOST_ROWS, VECTOR, vector_length
from fused_norm.kernels.units import ACCESS_BYTES
from fused_norm.ops.gemm.stand_in import QuantizedMm, quantized_mm
from fused_norm.ops.shapes import alignment, equal, hint, k_major, same_shape, symbols
from fused_norm.patterns.gradient import is_in_training
from fused_norm.patterns.nodes import (
    aten,
    dtype_name,
    is_cast,
    is_op,
    is_tensor,
    keeps_rows,
    operand,
    pads_rows,
    path,
    sole_reader,
    value,
)
from fused_norm.patterns.scalars import constant
from fused_norm.planning.gemm.adapter import Adapter
from fused_norm.planning.rule import DYNAMIC_WIDTH, Context
from fused_norm.reasons import Cause

PRODUCTS = aten.mm.default, aten.addmm.default, quantized_mm


@dataclass(frozen=True)
class Linear:
    """`alpha * a @ weight + beta * bias`, plus any adapter."""

    a: Node
    weight: Node
    bias: Node | None  # a vector, or addmm's matrix
    alpha: float
    beta: float
    steps: tuple[Node, ...]  # from the product to the result; each but the last is read only by the next
    padding: Node | None = None  # of `a`, with rows that the second step cuts off again
    quantization: Quantization | None = None
    scales: tuple[Node, ...] = ()  # the weight's, then those of any codes in `a`
    adapter: Adapter | None = None

    @property
    def dtype(self) -> torch.dtype:
        return value(self.steps[0]).dtype

    @property
    def n(self) -> Any:
        return value(self.steps[0]).shape[1]

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (self.padding, *self.steps, *(self.adapter.steps if self.adapter else ())) if node]

    @property
    def result(self) -> Node:
        return self.steps[-1]

    @property
    def gains_alone(self) -> bool:
        """With no epilogue."""
        return bool(self.quantization or self.adapter)

    @property
    def coefficients(self) -> tuple[float, float]:
        """alpha and beta. With no bias beta means nothing, so it is 1."""
        return self.alpha, self.beta if self.bias else 1.0

    @property
    def operands(self) -> list[Node]:
        adapter = (self.adapter.rows, self.adapter.weight) if self.adapter else ()
        return [node for node in (self.a, self.weight, *self.scales, self.bias, *adapter) if node]

    @classmethod
    def ending_at(cls, node: Any) -> Self | None:
        if is_op(node, aten.mm.default):
            return cls(operand(node, 0), operand(node, 1), None, 1.0, 1.0, (node,))
        if is_op(node, aten.addmm.default):
            alpha, beta = (constant(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
            if not alpha or beta is None:  # cuBLAS skips a term whose coefficient is zero, NaNs and all
                return None
            return cls(operand(node, 1), operand(node, 2), operand(node, 0) if beta else None, alpha, beta, (node,))
        if is_op(node, quantized_mm):
            call = QuantizedMm(*node.args)  # type: ignore[arg-type]
            quantization = Quantization.from_text(call.quantization)
            return cls(call.a, call.weight, call.bias, 1.0, 1.0, (node,), None, quantization, tuple(call.scales))
        if is_op(node, aten.slice.Tensor):
            return cls._unpadded(node)
        if is_op(node, aten.add.Tensor) and not node.kwargs:
            for term, bias in (node.args, node.args[::-1]):
                if (
                    _is_bias(bias, node)
                    and (inner := cls._feeding(term, node, value(node).dtype))
                    and inner.bias is None
                ):
                    return replace(inner, bias=bias, beta=1.0)
        return cls._adapted(node)

    @classmethod
    def starting_at(cls, product: Node) -> Self | None:
        """With a bias and an adapter that are added afterwards."""
        cut = sole_reader(product)
        linear = (is_op(cut, aten.slice.Tensor) and cls._unpadded(cut)) or cls.ending_at(product)
        while linear and is_op(add := sole_reader(last_reshape(linear.result)), aten.add.Tensor):
            longer = cls.ending_at(add if value(add).dtype == linear.dtype else sole_reader(add))
            if not (longer and longer.steps[0] is product):
                break
            linear = longer
        return linear

    @classmethod
    def _adapted(cls, node: Any) -> Self | None:
        """In training alone: with few rows, an epilogue that reads the adapter's product is quicker."""
        add = operand(node) if is_cast(node) and sole_reader(operand(node)) is node else node
        if not is_op(add, aten.add.Tensor) or add.kwargs or not is_in_training(add):
            return None
        for term, other in (add.args, add.args[::-1]):
            if (adapter := Adapter.feeding(other, add)) and (inner := cls._feeding(term, add, value(node).dtype)):
                is_plain = inner.alpha == 1 and not (inner.adapter or inner.quantization or inner.padding)
                if is_plain and adapter.fits(inner.dtype) and 2 * adapter.rank <= (hint(value(inner.a).shape[1]) or 0):
                    return replace(inner, steps=(*inner.steps, *path(add, node)), adapter=adapter)
        return None

    @classmethod
    def _unpadded(cls, cut: Node) -> Self | None:
        product = operand(cut)
        padded = cls.ending_at(product) if is_op(product, *PRODUCTS) and sole_reader(product) is cut else None
        if (
            not padded
            or padded.quantization
            or not pads_rows(padded.a)
            or (padded.bias and value(padded.bias).ndim != 1)
        ):
            return None
        a, kept = operand(padded.a), value(cut)
        if not same_shape(kept.shape, (value(a).shape[0], value(product).shape[1])):
            return None
        is_prefix = equal(kept.storage_offset(), 0) and same_shape(kept.stride(), value(product).stride())
        return replace(padded, a=a, steps=(product, cut), padding=padded.a) if is_prefix else None

    @classmethod
    def _feeding(cls, term: Any, reader: Node, dtype: torch.dtype) -> Self | None:
        """The product that reaches `reader`, and nothing else, as its operand `term`."""
        if not is_tensor(term) or value(term).dtype != dtype:
            return None
        if not same_shape(value(term).shape, value(reader).shape):
            return None
        between = [term, reader]
        while sole_reader(between[0]) is between[1] and keeps_rows(between[0]):
            between.insert(0, operand(between[0]))
        inner = cls.ending_at(between[0]) if sole_reader(between[0]) is between[1] else None
        return inner and replace(inner, steps=(*inner.steps, *between[1:]))

    def check(self, context: Context, called: str = "its GEMM") -> str | None:
        reason = self._check_sizes(context) or self._check_codes() or self._check_layout() or self._check_chip(context)
        return reason and reason.format(gemm=called)

    def _check_sizes(self, context: Context) -> str | None:
        a, weight = value(self.a), value(self.weight)
        if self.dtype not in GEMM_DTYPES:
            return Cause.DTYPE(f"{{gemm}} is in {dtype_name(self.a)}, and ours takes float16 and bfloat16")
        sizes = symbols(math.prod(self._fixed_sizes))
        if any(hint(size) is None for size in self._fixed_sizes) or sizes & context.dynamic_symbols:
            return DYNAMIC_WIDTH
        if sizes & context.changing_symbols:
            return Cause.DYNAMIC_SIZE(
                "{gemm}'s second operand has sizes that vary, and a kernel is built for one weight shape"
            )
        if 0 in (*map(hint, weight.shape), hint(a.shape[0])) or (hint(a.shape[0]) or 0) >= MOST_ROWS:
            return Cause.KERNEL_LIMIT(f"{{gemm}} is empty, or has {MOST_ROWS} rows or more")
        if alignment([a.shape[1], self.n]) < VECTOR:
            k, n = hint(a.shape[1]), hint(self.n)
            return Cause.KERNEL_LIMIT(f"{{gemm}}'s weight is {n} x {k}, and ours needs multiples of {VECTOR}")
        return None

    def _check_codes(self) -> str | None:
        if not (quantization := self.quantization):
            return None
        if not k_major(value(self.weight)):
            return Cause.LAYOUT("{gemm}'s quantized weight is not stored as nn.Linear stores one")
        if not quantization.is_int4 and hint(value(self.a).shape[1]) % (multiple := quantization.group or ACCESS_BYTES):
            return Cause.KERNEL_LIMIT(f"{{gemm}} has a K that is no multiple of {multiple}")
        if self.bias and (value(self.bias).dtype != self.dtype or value(self.bias).ndim != 1):
            return Cause.DTYPE("{gemm}'s bias is no vector of its result's dtype")
        return None

    def _check_layout(self) -> str | None:
        weight, product = value(self.weight), value(self.steps[0])
        contiguous_axes = {"input": (value(self.a), 1), "weight": (weight, 0 if k_major(weight) else 1)}
        if self.bias:
            if not any(same_shape(value(self.bias).shape, product.shape[dim:]) for dim in (0, 1)):
                return Cause.LAYOUT("{gemm}'s bias is broadcast, or has more dimensions than it needs")
            contiguous_axes["bias"] = value(self.bias), -1
        for name, (tensor, axis) in contiguous_axes.items():
            if not _is_aligned(tensor, axis):
                return Cause.LAYOUT(
                    f"{{gemm}}'s {name} lacks the contiguous rows on 16-byte boundaries that ours needs"
                )
        return None

    def _check_chip(self, context: Context) -> str | None:
        if context.gemm_veto:
            return Cause.RECOMPUTATION(f"{{gemm}} stays with cuBLAS {context.gemm_veto}")
        chip, rows = context.target.chip, value(self.a).shape[0]
        if not chip.has_wgmma and (lack := self._lack_without_wgmma(context)):
            return Cause.DEVICE(f"{{gemm}} stays with PyTorch, since on {chip.name} ours {lack}")
        return context.costs.doubt(rows) if context.checks_profit else None

    def _lack_without_wgmma(self, context: Context) -> str | None:
        rows, quantization = value(self.a).shape[0], self.quantization
        if symbols(rows) or hint(rows) > SKINNY_ROWS[-1] or context.batch_invariant:
            return f"takes only a static count of up to {SKINNY_ROWS[-1]} rows"
        if quantization and "float8" in quantization.weights and not context.target.chip.converts_fp8:
            return "takes no FP8"
        return "takes no adapter" if self.adapter else None

    def specialize(self) -> None:
        for size in self._fixed_sizes:
            guard_int(size)

    @property
    def _fixed_sizes(self) -> list[Any]:
        adapter = value(self.adapter.weight).shape if self.adapter else ()
        return [*value(self.weight).shape, value(self.a).shape[1], *adapter]


def last_reshape(node: Node) -> Node:
    """Follows the reshapes of leading dimensions for as long as they are the only readers."""
    while keeps_rows(following := sole_reader(node)):
        node = following
    return node


def _is_bias(arg: Any, add: Node) -> TypeGuard[Node]:
    is_vector = is_tensor(arg) and value(arg).dtype == value(add).dtype and value(add).ndim > 1
    return is_vector and same_shape(value(arg).shape, value(add).shape[-1:])


def _is_aligned(tensor: torch.Tensor, contiguous_axis: int) -> bool:
    axis = contiguous_axis % tensor.ndim
    steps = [tensor.stride(dim) for dim in range(tensor.ndim) if dim != axis and not equal(tensor.shape[dim], 1)]
    overlaps = any((hint(step) or 0) < hint(tensor.shape[axis]) for step in steps)
    is_whole = not any((hint(step) or 0) % vector_length(tensor.dtype) for step in (tensor.storage_offset(), *steps))
    return equal(tensor.stride(axis), 1) and not overlaps and is_whole
