"""A program: fp32 steps over the rows of some operands, and what is stored of them.

A step's value has one number for each column of a row, or one for the whole row. Only stores and "round" round.

| Step | Arguments | Parameter |
|---|---|---|
| "load" | | the operand's number |
| "term" | a load | which of its operand's terms, or of its index's |
| "scalar" | | the number of a float that is given at launch |
| a row of `POINTWISE` | its operands | |
| "round" | x | a dtype's name |
| "rotate_half", which gives (-b, a) for each pair (a, b) of columns | x | their distance, a power of two |
| "norm" | x, eps | the fields of a `Statistic` |
| "rstd", "mean" | a norm | |
| "column", which gives each column's number | | |
| "row_mean", in a backward | x | |
| one of `TOTALS`, which a backward stores | x | |
| one of `PARTIALS`, which a GEMM stores for each tile of a row | x | |
"""

import ast
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from fused_norm.program.pointwise import POINTWISE
from fused_norm.program.recipe import Recipe

Rows = Literal["none", "each", "grouped", "periodic", "split", "indexed"]

PARTIALS = {  # with how many numbers each is
    "sum": 1,
    "squares": 1,
    "amax": 1,
    "moments": 2,  # the mean, and the sum of squared deviations from it
    "powers": 2,  # the maximum, and the sum of exp(x - maximum)
}
TOTALS = "column_sum", "group_sum"  # over all rows, and over each period of them

# How many numbers a launch gives with each kind of operand.
_STRIDES = {"none": 0, "each": 1, "grouped": 1, "periodic": 1, "split": 2, "indexed": 2}


class Operand(NamedTuple):
    """Its `rows` say where row r starts, given its strides and the launch's period n:

    none      0, as for a weight
    each      r * stride
    grouped   r // n * stride, as for a gate of each sample
    periodic  r % n * stride, as for a table of positions
    split     r // n * outer stride + r % n * inner stride
    indexed   index[r] * stride, as for an embedding. Its second number is how many rows it has

    One with `terms` has several rows for each of the program's, and a last stride that leads from one to the next.
    """

    dtype: str
    rows: Rows = "each"
    has_columns: bool = True  # which are contiguous
    indexed_by: int | None = None  # the number of another operand
    wraps: bool = False  # a negative index counts from the end
    terms: int = 0
    column_period: int = 0  # it has only this many columns, which repeat along a row, as for each head

    @property
    def stride_count(self) -> int:
        return _STRIDES[self.rows] + bool(self.terms)

    @property
    def is_streamed(self) -> bool:
        """Whether every row of the program has its own elements to read."""
        return self.has_columns and not self.column_period and self.rows in ("each", "split", "indexed")


class Step(NamedTuple):
    op: str
    arguments: tuple[int, ...] = ()  # earlier steps
    parameter: Any = None


class Statistic(NamedTuple):
    """The norm is (x - mean) * rstd, where rstd = rsqrt(scale * sum((x - mean)^2) + eps)."""

    centerings: int = 0  # 0 takes the mean for zero. 2 also subtracts the mean of what the first one left
    eps_is_floor: bool = False  # under the root, in place of being added
    scale: float | None = None  # in place of 1 / width


class Store(NamedTuple):
    step: int
    dtype: str


class Quantize(NamedTuple):
    step: int
    recipe: Recipe


@dataclass(frozen=True, repr=False)
class Program:
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]  # dense, in this order
    scalar_count: int = 0
    quantize: Quantize | None = None

    def __repr__(self) -> str:
        return f"Program.from_text({self.to_text()!r})"

    def to_text(self) -> str:
        """For an op's argument, and for the keys of the kernel cache and the tuning table."""
        lists = ([tuple(each) for each in part] for part in (self.steps, self.operands, self.stores))
        quantize = self.quantize and (self.quantize.step, ast.literal_eval(self.quantize.recipe.to_text()))
        return repr((*lists, self.scalar_count, quantize))

    @classmethod
    @functools.cache
    def from_text(cls, text: str) -> Self:
        steps, operands, stores, scalar_count, quantize = ast.literal_eval(text)
        return cls(
            tuple(map(Operand._make, operands)),
            tuple(map(Step._make, steps)),
            tuple(map(Store._make, stores)),
            scalar_count,
            quantize and Quantize(quantize[0], Recipe.from_text(repr(quantize[1]))),
        )

    @property
    def recipe(self) -> Recipe | None:
        return self.quantize.recipe if self.quantize else None

    @property
    def norms(self) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.op == "norm"]

    @property
    def instructions(self) -> int:
        """Of its pointwise steps, for each element."""
        ops = (step.op for number, step in enumerate(self.steps) if self.has_columns(number))
        return sum(POINTWISE[op].instructions for op in ops if op in POINTWISE)

    @property
    def whole_stores(self) -> list[Store]:
        """Those that have an element for each column."""
        return [store for store in self.stores if self.steps[store.step].op not in ("rstd", "mean", *PARTIALS, *TOTALS)]

    @property
    def totals(self) -> list[Store]:
        return [store for store in self.stores if self.steps[store.step].op in TOTALS]

    @property
    def row_means(self) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.op == "row_mean"]

    @property
    def has_periods(self) -> bool:
        return any(operand.rows in ("grouped", "periodic", "split") for operand in self.operands)

    def statistic(self, norm: int) -> Statistic:
        return Statistic(*self.steps[norm].parameter)

    def is_statistic(self, step: int) -> bool:
        """Such a step is stored as one number a row, and any other as a whole row."""
        return self.steps[step].op in ("rstd", "mean")

    def has_columns(self, step: int) -> bool:
        return self._with_columns[step]

    def needed_for(self, steps: Iterable[int], given: Collection[int] = ()) -> list[int]:
        """The steps and all that they are computed from, in order. The `given` ones need nothing."""
        needed = set(steps)
        for number in reversed(range(len(self.steps))):
            if number in needed and number not in given:
                needed.update(self.steps[number].arguments)
        return sorted(needed)

    def terms(self, operand: int) -> int:
        """How many rows of it each row of the program reads."""
        index = self.operands[operand].indexed_by
        return self.operands[operand if index is None else index].terms or 1

    def follows(self, step: int, sources: Iterable[int]) -> bool:
        """Whether it is one of them, or is computed from one."""
        return not set(sources).isdisjoint(self.needed_for([step]))

    def operands_for(self, steps: Iterable[int]) -> list[int]:
        """Those that these steps load, and their indices."""
        loaded = {self.steps[number].parameter for number in steps if self.steps[number].op == "load"}
        return sorted(loaded | {index for number in loaded if (index := self.operands[number].indexed_by) is not None})

    @functools.cached_property
    def _with_columns(self) -> list[bool]:
        found: list[bool] = []
        for op, arguments, parameter in self.steps:
            if op == "load":
                found.append(self.operands[parameter].has_columns)
            else:
                is_pointwise = op in POINTWISE or op == "term"
                found.append(
                    op in ("norm", "round", "rotate_half", "column")
                    or (is_pointwise and any(found[each] for each in arguments))
                )
        return found
