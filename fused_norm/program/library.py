"""Programs for callers that have no graph to read one from."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from fused_norm.program.builder import Builder
from fused_norm.program.ir import Operand, Program, Statistic, Step, Store
from fused_norm.program.recipe import Recipe, name_of

Dtype = torch.dtype | None  # `None` for what is absent
Value = TypeVar("Value")


@functools.cache
def add_norm(
    x: torch.dtype,
    residual: Dtype = None,
    weight: Dtype = None,
    bias: Dtype = None,
    *,
    y: Dtype = None,
    h: Dtype = None,
    centered: bool = False,
    eps_is_floor: bool = False,
    moment_scale: float | None = None,
    saves: tuple[str, ...] = (),
    rounds_sum: bool = False,
    has_coefficients: bool = False,
    recipe: Recipe | None = None,
) -> Program:
    """h = x_scale * x + residual; y = norm(h) * (weight + offset) + bias.

    The operands are those of x, residual, weight and bias that are present. The stores are y and h, and then `saves`:
    "rstd", "mean" or both. The scalars are eps and, with `has_coefficients`, x_scale and offset.
    """
    builder = Builder()
    value = builder.load(Operand(name_of(x)))
    eps, *coefficients = (builder.scalar() for _ in range(3 if has_coefficients else 1))
    if residual:
        value = builder.step("mul", value, coefficients[0]) if coefficients else value
        value = builder.step("add", value, builder.load(Operand(name_of(residual))))
    total = builder.rounded(value, h) if rounds_sum and h else value
    value = norm = builder.norm(total, eps, centered, eps_is_floor, moment_scale)
    if weight:
        factor = builder.load(Operand(name_of(weight), "none"))
        value = builder.step("mul", value, builder.step("add", factor, coefficients[1]) if coefficients else factor)
    if bias:
        value = builder.step("add", value, builder.load(Operand(name_of(bias), "none")))
    for step, dtype in (value, y), (total, h), *((builder.step(name, norm), torch.float32) for name in saves):
        if dtype:
            builder.store(step, dtype)
    return builder.finish(value, recipe)


@functools.cache
def copy(dtype: torch.dtype) -> Program:
    builder = Builder()
    builder.store(builder.load(Operand(name_of(dtype))), dtype)
    return builder.finish()


@functools.cache
def activation(name: str, dtype: torch.dtype, gated: bool) -> Program:
    """name(x), times a second operand if it is gated."""
    builder = Builder()
    value = builder.step(name, builder.load(Operand(name_of(dtype))))
    builder.store(builder.step("mul", value, builder.load(Operand(name_of(dtype)))) if gated else value, dtype)
    return builder.finish()


@functools.cache
def norm_backward(
    x: torch.dtype,
    dy: torch.dtype,
    dresidual: Dtype = None,
    weight: Dtype = None,
    dweight: Dtype = None,
    dbias: Dtype = None,
    centered: bool = False,
) -> Program:
    """The operands are those of x, dy, rstd, the mean, the weight and dresidual that are present.

    The stores are dx, and those of dweight and dbias that are wanted.
    """
    builder, statistic = Builder(), Operand("float32", has_columns=False)
    h, gradient, rstd = map(builder.load, (Operand(name_of(x)), Operand(name_of(dy)), statistic))
    n = builder.step("mul", builder.step("sub", h, builder.load(statistic)) if centered else h, rstd)
    g = builder.step("mul", gradient, builder.load(Operand(name_of(weight), "none"))) if weight else gradient
    dx = input_gradient(builder.step, g, n, rstd, centered)
    builder.store(builder.step("add", dx, builder.load(Operand(name_of(dresidual)))) if dresidual else dx, x)
    if dweight:
        builder.store(builder.step("column_sum", builder.step("mul", gradient, n)), dweight)
    if dbias:
        builder.store(builder.step("column_sum", gradient), dbias)
    return builder.finish()


def input_gradient(step: Callable[..., Value], g: Value, n: Value, rstd: Value, centered: bool) -> Value:
    """Of a norm whose result n has the gradient g."""
    rest = step("fma", n, step("neg", step("row_mean", step("mul", g, n))), g)
    return step("mul", step("sub", rest, step("row_mean", g)) if centered else rest, rstd)


@functools.cache
def folding(matrix: torch.dtype, weight: Dtype, bias: Dtype, own_bias: Dtype) -> Program:
    """Moves a LayerNorm's weight and bias into a product, whose matrix has a row for each output.

    The operands are those that are present, and the scalars are the weight's offset, alpha, beta and the width. It
    stores the new matrix, the new bias, and the sums of the new matrix's rows as they are rounded.
    """
    builder = Builder()
    offset, alpha, beta, width = (builder.scalar() for _ in range(4))

    def row_sum(step: int, addend: int | None = None) -> int:
        terms = builder.step("mul", step, width)
        terms = terms if addend is None else builder.step("add", terms, addend)
        return builder.step("mean", builder.step("norm", terms, width, parameter=tuple(Statistic(centerings=1))))

    scaled = folded = builder.step("mul", builder.load(Operand(name_of(matrix))), alpha)
    if weight:
        folded = builder.step(
            "mul", scaled, builder.step("add", builder.load(Operand(name_of(weight), "none")), offset)
        )
    shift = builder.load(Operand(name_of(bias), "none")) if bias else builder.step("sub", width, width)  # zero
    own = builder.step("mul", builder.load(Operand(name_of(own_bias), has_columns=False)), beta) if own_bias else None
    builder.store(folded, matrix)
    builder.store(row_sum(builder.step("mul", scaled, shift), own), torch.float32)
    builder.store(row_sum(builder.rounded(folded, matrix)), torch.float32)
    return builder.finish()


def with_rotation(whole: Program, store: int, tables: Sequence[Operand], distance: int, dtype: str) -> Program:
    """Stores `x * cos + rotate_half(x) * sin` in the place of x. The two tables are its last operands."""
    x, (cos, sin, turned, product, result) = whole.stores[store].step, range(len(whole.steps), len(whole.steps) + 5)
    steps = (
        *(Step("load", (), len(whole.operands) + number) for number in range(2)),
        Step("rotate_half", (x,), distance),
        Step("mul", (turned, sin)),
        Step("fma", (x, cos, product)),
    )
    stores = tuple(Store(result, dtype) if number == store else each for number, each in enumerate(whole.stores))
    return replace(whole, operands=(*whole.operands, *tables), steps=(*whole.steps, *steps), stores=stores)
