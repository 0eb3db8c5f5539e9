"""How a GEMM's operands are quantized."""

import ast
import functools
from dataclasses import astuple, dataclass, replace
from typing import Self

from fused_norm.program.ir import Operand
from fused_norm.program.recipe import Recipe

INT4 = "int4"
PACKED_COLUMNS = 8  # of INT4 weights, which share a row of words
INT4_GROUPS = 32, 64, 128, 256
BLOCK = 128  # the side of a block of 8-bit weights that share a scale


@dataclass(frozen=True, repr=False)
class Quantization:
    """8-bit weights stand for `code * scale`, and their scales lie in a matrix [K / group, N / span].

    INT4 weights stand for `(code - 8) * scale + zero` in bf16. They are int32 [N / 8, K] in the order of
    `_convert_weight_to_int4pack`, and their scales are [K / group, 2 N], each before its zero.

    Where `a` is quantized too, its scales are [M, K / group]. They and its codes are given, or else the kernel takes
    `a` in 16 bits and applies `recipe` on the way in.
    """

    weights: str  # an FP8 dtype, "int8" or INT4
    scale_dtype: str = "float32"
    span: int = 1  # columns that share a scale; 0 for all
    group: int = 0  # along K; 0 for all
    a: str | None = None  # the dtype of its codes
    a_scale_dtype: str = "float32"
    promotes: bool = False  # adds each k-tile's sums up in fp32, since the tensor cores' FP8 sums have 14 bits
    has_library: bool = True  # one call of PyTorch's computes it, after weights alone have been written out
    recipe: Recipe | None = None
    rows: int = 0  # with a recipe, for which the kernel is built
    is_int8pack: bool = False  # Inductor would call `_weight_int8pack_mm`, which uses no tensor cores

    def __repr__(self) -> str:
        return f"Quantization.from_text({self.to_text()!r})"

    def to_text(self) -> str:
        return repr(astuple(self))

    @classmethod
    @functools.cache
    def from_text(cls, text: str) -> Self:
        own = cls(*ast.literal_eval(text))
        return replace(own, recipe=own.recipe and Recipe.from_text(repr(own.recipe)))

    @property
    def is_int4(self) -> bool:
        return self.weights == INT4

    @property
    def bits(self) -> int:
        return 4 if self.is_int4 else 8

    @property
    def columns_per_row(self) -> int:
        """Of the weight as it is stored."""
        return PACKED_COLUMNS if self.is_int4 else 1

    @property
    def takes_codes(self) -> bool:
        return bool(self.a) and not self.recipe

    def weight_operands(self) -> tuple[Operand, Operand]:
        """A weight and its scales."""
        if self.is_int4:
            return Operand("int32"), Operand(self.scale_dtype)
        return Operand(self.weights), scale_operand(self.scale_dtype)

    def scale_column(self, column: int) -> int:
        """Where that column's scale is, along the scales' last dimension."""
        return 2 * column if self.is_int4 else self.span and column // self.span


def scale_operand(dtype: str) -> Operand:
    """A matrix with any two strides, which are zero where it is broadcast."""
    return Operand(dtype, "split", has_columns=False)
