"""A quantizer as data. For each group of a row:

values = y, rounded to `precision`
codes  = encode(values * factor), or values / factor
scales = any other terms that the graph reads

A term is a nested tuple `(operation, dtype, *arguments)`, whose arguments are terms or Python numbers. Operations have
ATen's names, and each rounds to its dtype as it does in eager. The leaves are

("amax", "float32")               the largest magnitude among the group's values
("tensor_amax", "float32")        the same over all rows
("input", dtype, index)           a tensor of one element on the GPU
("host", "float64", index)        a Python float that Dynamo left dynamic
("constant", dtype, number)
"""

import ast
import functools
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any, Self

import torch

Term = tuple[Any, ...]

AMAX: Term = "amax", "float32"
TENSOR_AMAX: Term = "tensor_amax", "float32"
LEAVES = "amax", "tensor_amax", "input", "host", "constant"
MOST_INPUTS = 2
MOST_SCALES = 2
MOST_MAXIMA = 128  # that the second of two stages reduces by itself
SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4

E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
FLOATS = "float16", "bfloat16", "float32", "float64"
INTEGERS = "uint8", "int32"
LARGEST = {E4M3: 448.0, E5M2: 57344.0, "e2m1": 6.0}
FP8 = tuple(name for name in LARGEST if name.startswith("float8"))
E2M1_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0

COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_NUMERIC = "add", "sub", "mul", "neg", "maximum", "minimum", "clamp_min", "clamp_max", *COMPARISONS
_REAL = "div", "reciprocal", "abs", "log2", "exp2", "floor", "ceil", "round", "isnan", "isinf"
_BITWISE = "bitwise_and", "bitwise_or", "bitwise_left_shift", "bitwise_right_shift"
# The dtypes of the last tensor argument for which the kernel has each operation.
OPERATIONS = {
    **dict.fromkeys((*_NUMERIC, "where"), FLOATS + INTEGERS),
    **dict.fromkeys(_REAL, FLOATS),
    **dict.fromkeys(_BITWISE, INTEGERS),
    **dict.fromkeys(("logical_and", "logical_or", "logical_not"), ("bool",)),
}
_VIEWS = {("float32", "int32"), ("int32", "float32"), ("uint8", E8M0), (E8M0, "uint8"), (E4M3, "uint8")}


@dataclass(frozen=True)
class Encoding:
    """From a scaled value to its code. A float code is the nearest one, ties to even, and saturates."""

    name: str  # E4M3, E5M2, "int8" or "e2m1"
    precision: str = "float32"  # to which the scaled value is rounded first
    low: float | None = None
    high: float | None = None
    truncates: bool = False  # int8, in place of rounding
    nan_as: float = 6.0  # e2m1, which has no NaN

    @property
    def bits(self) -> int:
        return 4 if self.name == "e2m1" else 8

    @property
    def dtype(self) -> str:
        """Two e2m1 codes share a byte, the first in its low half."""
        return "uint8" if self.name == "e2m1" else self.name


@dataclass(frozen=True)
class Recipe:
    precision: str
    group: int  # consecutive values that share an amax; the width where no term has one
    factor: Term | float
    divides: bool
    encoding: Encoding
    # Each with its layout: "rows" or "columns" for the dimension that is outermost, "swizzled", or "scalar".
    scales: tuple[tuple[Term, str], ...] = ()

    def leaves(self) -> set[Term]:
        return set().union(leaves(self.factor), *(leaves(term) for term, _ in self.scales))

    @property
    def has_two_stages(self) -> bool:
        return TENSOR_AMAX in self.leaves()

    def to_text(self) -> str:
        return repr(astuple(self))

    @classmethod
    @functools.cache
    def from_text(cls, text: str) -> Self:
        precision, group, factor, divides, encoding, scales = ast.literal_eval(text)
        return cls(precision, group, factor, divides, Encoding(*encoding), scales)


def operands(term: Term) -> Iterator[Term]:
    return (argument for argument in term[2:] if isinstance(argument, tuple))


@functools.cache
def leaves(term: Term | float) -> frozenset[Term]:
    if not isinstance(term, tuple):
        return frozenset()
    return frozenset([term]) if term[0] in LEAVES else frozenset().union(*map(leaves, operands(term)))


@functools.cache
def missing_operation(term: Term | float) -> str | None:
    """Names a step that the kernel cannot take, if there is one."""
    if not isinstance(term, tuple):
        return None
    operation, dtype = term[:2]
    if operation in LEAVES:
        return None if dtype in FLOATS + INTEGERS else f"a value in {dtype}"
    *_, (_, source, *_) = operands(term)
    if operation == "view":
        is_known = (source, dtype) in _VIEWS
    elif operation == "cast":
        is_known = source in (*FLOATS, *INTEGERS, E4M3, "bool") and dtype in (*FLOATS, *INTEGERS, E4M3)
    else:
        is_known = source in OPERATIONS.get(operation, ())
    own = None if is_known else f"{operation} from {source} to {dtype}"
    return next(filter(None, (*map(missing_operation, operands(term)), own)), None)


def swizzled_shape(rows: Any, groups: Any) -> tuple[Any, Any]:
    """Padded to whole tiles."""
    row_tiles = (rows + SWIZZLE_ROWS - 1) // SWIZZLE_ROWS
    return row_tiles * SWIZZLE_ROWS, (groups + SWIZZLE_COLUMNS - 1) // SWIZZLE_COLUMNS * SWIZZLE_COLUMNS


def swizzled_offset(row: Any, group: Any, groups: int) -> Any:
    """Tiles of 128 x 4 lie in row-major order. Within one, rows that are 32 apart are neighbours."""
    tile = row // SWIZZLE_ROWS * (swizzled_shape(0, groups)[1] // SWIZZLE_COLUMNS) + group // SWIZZLE_COLUMNS
    return tile * 512 + row % 32 * 16 + row % SWIZZLE_ROWS // 32 * 4 + group % SWIZZLE_COLUMNS


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name)


def name_of(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
