"""Multiplies or divides values by a quantizer's factor, with the bits of an exact division."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import cutlass.cute as cute
from cutlass import Boolean, Float32

from fused_norm.kernels.rows import scale_terms
from fused_norm.kernels.tracing import either, ptx, select
from fused_norm.program.recipe import Recipe, Term

_ORDINARY = 2.0**60  # within this of 1, no step of the quick division overflows or loses bits


class Factor(NamedTuple):
    multiplier: Float32  # for a divisor its reciprocal, or NaN where that will not do
    divisor: Float32 | None

    @classmethod
    def of(cls, recipe: Recipe, known: dict[Term, Any]) -> Self:
        term = recipe.factor
        factor = Float32(scale_terms.evaluate(term, known) if isinstance(term, tuple) else term)
        if not recipe.divides:
            return cls(factor, None)
        if (reciprocal := scale_terms.host_reciprocal(term, known)) is not None:
            return cls(Float32(reciprocal), None)
        is_ordinary = (factor > 1 / _ORDINARY) & (factor < _ORDINARY)
        return cls(select(is_ordinary, 1.0 / factor, Float32(float("nan"))), factor)

    def apply(self, value: Float32, is_ordinary: bool) -> Float32:
        if self.divisor is not None and not is_ordinary:
            return value / self.divisor
        product = ptx("mul.rn.f32 $0, $1, $2;", Float32, value, self.multiplier)
        if self.divisor is None:
            return product
        # With a correctly rounded reciprocal, one correction gives the correctly rounded quotient.
        # It is subtracted, not added, so that a zero keeps its sign.
        correct = "neg.f32 t, $2; fma.rn.f32 t, $1, $3, t; neg.f32 t, t; fma.rn.f32 $0, t, $4, $1;"
        return ptx(f"{{ .reg .f32 t; {correct} }}", Float32, product, value, self.divisor, self.multiplier)


def with_scaling(recipe: Recipe, extremes: Sequence[tuple[Float32, Factor]], body: Callable[[bool], None]) -> None:
    """Tells `body` whether all its values are ordinary, given their largest magnitudes and their factors."""
    if recipe.encoding.name != "e2m1" and all(factor.divisor is None for _, factor in extremes):
        body(True)
    else:
        in_range = (cute.math.absf(amax * factor.multiplier) < _ORDINARY for amax, factor in extremes)
        either(reduce(Boolean.__and__, in_range), lambda: body(True), lambda: body(False))
