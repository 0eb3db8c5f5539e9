"""Numbers that stand for C++ expressions, so that running a Python launcher writes it down.

Where a branch depends on one, the launcher runs again for each side. A remainder is only ever a test of alignment, so
it is required to be zero instead.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fused_norm.ops.direct import NoLaunch


class _Undecided(Exception):
    """With the condition."""


class Path:
    """One run of a launcher. `lines` are those since its last decision."""

    def __init__(self, decisions: Sequence[bool]) -> None:
        self.lines: list[str] = []
        self._decisions, self._known, self._names = list(decisions), dict[str, bool](), itertools.count()

    def decide(self, condition: str) -> bool:
        if condition not in self._known:
            if not self._decisions:
                raise _Undecided(condition)
            self._known[condition], self.lines = self._decisions.pop(0), []
        return self._known[condition]

    def require_zero(self, remainder: str) -> None:
        if remainder not in self._known:
            self._known[remainder] = False
            self.lines.append(f"require_aligned({remainder});")

    def named(self, kind: str, expression: str) -> str:
        self.lines.append(f"auto {(name := f'{kind}{next(self._names)}')} = {expression};")
        return name


def statements(run: Callable[[Path], None], decisions: tuple[bool, ...] = ()) -> list[str]:
    try:
        run(path := Path(decisions))
    except NoLaunch as error:
        return [f'throw std::invalid_argument("{error}");']
    except _Undecided as condition:
        yes, no = ([f"  {line}" for line in statements(run, (*decisions, side))] for side in (True, False))
        return [*path.lines, f"if ({condition} != 0) {{", *yes, "} else {", *no, "}"]
    return path.lines


def spelled(number: Any) -> str:
    if isinstance(number, Number):
        return number.text
    if isinstance(number, float):
        return repr(number) if math.isfinite(number) else f'std::strtod("{number}", nullptr)'
    return f"int64_t{{{int(number)}}}"


def _operator(pattern: str) -> Callable[["Number", Any], "Number"]:
    return lambda self, other: Number(self.path, pattern.format(a=self.text, b=spelled(other)))


@dataclass(frozen=True, eq=False)
class Number:
    path: Path
    text: str
    is_remainder: bool = False

    __add__ = __radd__ = _operator("({a} + {b})")
    __mul__ = __rmul__ = _operator("({a} * {b})")
    __sub__, __rsub__ = _operator("({a} - {b})"), _operator("({b} - {a})")
    __floordiv__, __rfloordiv__ = _operator("floor_divide({a}, {b})"), _operator("floor_divide({b}, {a})")
    __lt__, __le__ = _operator("({a} < {b})"), _operator("({a} <= {b})")
    __gt__, __ge__ = _operator("({a} > {b})"), _operator("({a} >= {b})")
    __eq__, __ne__ = _operator("({a} == {b})"), _operator("({a} != {b})")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("({a} && {b})")
    __or__ = __ror__ = _operator("({a} || {b})")

    def __neg__(self) -> "Number":
        return 0 - self

    def __mod__(self, divisor: int) -> "Number":
        return Number(self.path, f"{self.text} % {divisor}", is_remainder=True)

    def __bool__(self) -> bool:
        if self.is_remainder:
            self.path.require_zero(self.text)
        return self.path.decide(self.text)
