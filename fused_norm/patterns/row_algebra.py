"""Polynomials in a norm's tensors and in sums over its rows, to tell whether two ways of writing a gradient agree."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

Monomial = frozenset[tuple[Hashable, int]]  # symbols with their powers

X, MEAN, RSTD = "x", "mean", "rstd"


@dataclass(frozen=True)
class RowSum:
    """A symbol for the sum of a monomial over each row."""

    of: Monomial


@dataclass(frozen=True)
class Polynomial:
    terms: dict[Monomial, float]

    @classmethod
    def of(cls, symbol: Hashable) -> Self:
        return cls({frozenset({(symbol, 1)}): 1.0})

    @classmethod
    def number(cls, number: float) -> Self:
        return cls.collect([(frozenset(), number)])

    @classmethod
    def collect(cls, terms: Iterable[tuple[Monomial, float]]) -> Self:
        """Like terms that cancel up to the rounding of their constants are dropped."""
        alike: dict[Monomial, list[float]] = {}
        for monomial, coefficient in terms:
            alike.setdefault(monomial, []).append(coefficient)
        return cls({key: sum(each) for key, each in alike.items() if abs(sum(each)) > 1e-6 * max(map(abs, each))})

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.collect([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * Polynomial.number(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        pairs = ((a, b) for a in self.terms for b in other.terms)
        return Polynomial.collect((_product(a, b), self.terms[a] * other.terms[b]) for a, b in pairs)

    def __pow__(self, exponent: int) -> "Polynomial":
        return math.prod([self] * exponent, start=Polynomial.number(1))

    def symbols(self) -> set[Hashable]:
        return {symbol for monomial in self.terms for symbol, _ in monomial}

    def row_sum(self, width: int, is_centered: bool) -> "Polynomial":
        """What is the same along a row moves out of the sum."""

        def summed() -> Iterator[tuple[Monomial, float]]:
            for monomial, coefficient in self.terms.items():
                outside = frozenset(each for each in monomial if is_per_row(each[0]))
                inside = monomial - outside
                if not inside or (is_centered and inside == {(X, 1)}):
                    yield _product(outside, frozenset({(MEAN, 1)} if inside else ())), coefficient * width
                else:
                    yield _product(outside, frozenset({(RowSum(inside), 1)})), coefficient

        return Polynomial.collect(summed())


def is_per_row(symbol: Hashable) -> bool:
    return symbol in (MEAN, RSTD) or isinstance(symbol, RowSum)


def _product(a: Monomial, b: Monomial) -> Monomial:
    return frozenset((Counter(dict(a)) + Counter(dict(b))).items())
