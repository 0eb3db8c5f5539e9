"""AITER's two calls, their limits, and the row programs that they compute."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.rows.config import RowSpec
from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops import row_reference
from fused_norm.ops.aiter_target import library
from fused_norm.ops.direct import Launcher
from fused_norm.program.ir import Program, Statistic, Step
from fused_norm.reasons import Cause

log = logging.getLogger(__name__)

MOST_ROWS = 2**24 - 1  # each takes up to 256 threads, and HIP counts a launch's threads in 32 bits
_WIDEST_SUM = 8192  # further columns are read back rounded


class Roles(NamedTuple):
    """The numbers of a program's operands and stores."""

    terms: tuple[int, ...]  # x, and the residual if there is one
    weight: int
    results: tuple[int, ...]  # y, and then the sum


def roles_in(program: Program) -> Roles | None:
    """If it is an RMSNorm with a weight and nothing else, or that of a sum which it also stores."""
    steps, stored = program.steps, [store.step for store in program.stores]
    if program.quantize or len(program.norms) != 1 or program.statistic(norm := program.norms[0]) != Statistic():
        return None
    total, eps = steps[norm].arguments
    adds = steps[total].op == "add"
    products = (number for number in stored if steps[number].op == "mul" and norm in steps[number].arguments)
    if (y := next(products, None)) is None or steps[eps] != Step("scalar", (), 0):
        return None
    weight = min(steps[y].arguments, key=norm.__eq__)
    loads = [steps[number] for number in (*(steps[total].arguments if adds else [total]), weight)]
    results = [y, total] if adds else [y]
    if any(each.op != "load" for each in loads) or sorted(stored) != sorted(results):
        return None
    *terms, vector = (each.parameter for each in loads)
    is_plain = all(each.has_columns and not each.column_period for each in program.operands)
    if not is_plain or program.operands[vector].rows != "none":
        return None
    return Roles(tuple(terms), vector, tuple(map(stored.index, results)))


def exceeded_aiter_limit(width: int, dtypes: set[torch.dtype], adds: bool) -> str | None:
    """AITER checks few of these itself, and a check that fails in its C++ may end the process."""
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return Cause.DTYPE("AITER needs its rows, weight and results all in float16 or all in bfloat16")
    if width % FULL_ALIGNMENT:
        return Cause.KERNEL_LIMIT(f"AITER is given only widths that are multiples of {FULL_ALIGNMENT}")
    if adds and width > _WIDEST_SUM:
        return Cause.KERNEL_LIMIT(f"AITER rounds a sum of more than {_WIDEST_SUM} columns before it normalises it")
    return None


def call_aiter(terms: Sequence[Tensor], weight: Tensor, eps: float, results: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """y, and the sum of two terms, in `results` if they are given. All but the weight are contiguous matrices."""
    # The optional arguments are left out, since their order differs between releases.
    if len(terms) == 1:
        y = library().rms_norm(terms[0], weight, eps)  # which takes no output
        return [results[0].copy_(y) if results else y]
    y, total = results or map(torch.empty_like, terms)
    library().rmsnorm2d_fwd_with_add(y, *terms, total, weight, eps)
    return y, total


def aiter_launcher(spec: RowSpec) -> Launcher:
    roles, width, reference = roles_in(spec.program), spec.width, functools.partial(row_reference.run, spec)
    assert roles is not None
    if not library():
        log.warning("this graph was compiled for AITER, which is missing; its much slower reference runs")
        return reference

    def launch(inputs: Sequence[Any], outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
        if not 0 < rows <= MOST_ROWS:
            return reference(inputs, outputs, rows, period, scalars)
        terms = [inputs[number][0].as_strided((rows, width), (width, 1)) for number in roles.terms]
        results = [outputs[number].as_strided((rows, width), (width, 1)) for number in roles.results]
        call_aiter(terms, inputs[roles.weight][0].as_strided((width,), (1,)), float(scalars[0]), results)

    return launch
