"""A recipe in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm.program import recipe as recipes
from fused_norm.program.recipe import AMAX, E2M1_VALUES, LARGEST, TENSOR_AMAX, Encoding, Recipe, Term, dtype_named


def quantize(
    recipe: Recipe, y: Tensor, inputs: Sequence[Tensor], maxima: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The codes and scales of a matrix, each flat and in the order in which the kernel stores it."""
    rows = len(y)
    values = y.to(dtype_named(recipe.precision)).float().view(rows, -1, recipe.group)
    amax = values.abs().amax(-1, keepdim=True)
    known: dict[Term, Any] = {AMAX: amax, TENSOR_AMAX: (amax if maxima is None else maxima).amax().view(1)}
    for leaf in recipe.leaves():
        if leaf[0] in ("input", "host"):
            known[leaf] = inputs[leaf[2]].view(() if leaf[0] == "host" else 1)
    factor = evaluate(recipe.factor, known, y.device)
    factor = factor.float() if isinstance(factor, Tensor) else factor
    codes = encode(recipe.encoding, (values / factor if recipe.divides else values * factor).flatten())
    return codes, [_laid_out(evaluate(term, known, y.device), layout, rows) for term, layout in recipe.scales]


def evaluate(term: Term | float, known: dict[Term, Any], device: torch.device) -> Any:
    """`known` holds the leaves, and gains every step."""
    if not isinstance(term, tuple):
        return term
    if term not in known:
        operation, dtype = term[0], dtype_named(term[1])
        arguments = [evaluate(each, known, device) for each in term[2:]]
        if operation == "constant":
            known[term] = torch.full((1,), arguments[0], dtype=dtype, device=device)
        elif operation in ("cast", "view"):
            known[term] = _cast(arguments[0], term[1]) if operation == "cast" else arguments[0].view(dtype)
        else:
            known[term] = getattr(torch.ops.aten, operation)(*arguments)
    return known[term]


def encode(encoding: Encoding, scaled: Tensor) -> Tensor:
    values = scaled.to(dtype_named(encoding.precision)).float()
    if (encoding.low, encoding.high) != (None, None):
        values = values.clamp(encoding.low, encoding.high)
    if encoding.name == "e2m1":
        codes = _e2m1(values.nan_to_num(encoding.nan_as))
        return codes[0::2] + 16 * codes[1::2]
    return _cast(values.round() if encoding.name == "int8" and not encoding.truncates else values, encoding.name)


def _cast(values: Tensor, dtype: str) -> Tensor:
    """To FP8 it saturates, as Inductor's does on a GPU. What eager does past the largest value varies by version."""
    if dtype in LARGEST:
        values = values.float().clamp(-LARGEST[dtype], LARGEST[dtype])
    return values.to(dtype_named(dtype))


def _e2m1(values: Tensor) -> Tensor:
    codes, magnitudes = values.signbit().to(torch.uint8) * 8, values.abs()
    for code in range(1, len(E2M1_VALUES)):
        midpoint = (E2M1_VALUES[code - 1] + E2M1_VALUES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return codes


def _laid_out(scales: Tensor, layout: str, rows: int) -> Tensor:
    if layout in ("scalar", "rows"):
        return scales.flatten()
    matrix = scales.view(rows, -1)
    if layout == "columns":
        return matrix.T.flatten()
    groups = matrix.shape[1]
    row, group = (torch.arange(count, device=scales.device) for count in (rows, groups))
    swizzled = matrix.new_zeros(recipes.swizzled_shape(rows, groups), dtype=torch.uint8).flatten()
    swizzled[recipes.swizzled_offset(row[:, None], group, groups)] = matrix.view(torch.uint8)
    return swizzled.view(scales.dtype)
