"""Tells which `Encoding` a chain of pointwise steps is by running it.

The steps from a scaled value to its code have many spellings; torchao's e2m1 takes forty nodes of bit arithmetic. But
they are a function of one value that changes only at rounding boundaries, so they are run at and beside every such
boundary, and at each number that they mention.
"""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.ops.quant_reference import encode, evaluate
from fused_norm.program.recipe import AMAX, E2M1_VALUES, LARGEST, Encoding, Term, operands

SCALED = AMAX  # the one leaf of such a chain: like an amax, it varies from element to element

_CPU = torch.device("cpu")
_GPU_NAN = 0x7FFFFFFF  # what any arithmetic on a GPU makes of a NaN
_NUDGES = 0, 1, -1, 2**14, -(2**14)  # in fp32 ulps. The larger ones tell a rounding to fp16 from one to bf16.


@functools.cache
def identify(chain: Term) -> Encoding | None:
    name = "e2m1" if chain[1] == "uint8" else chain[1]
    steps = _steps(chain)
    with compat.outside_of_compilation():
        probes = _probes([each for step in steps for each in step[2:] if isinstance(each, int | float)])
        try:
            codes = _run(chain, probes)
        except (RuntimeError, TypeError):  # a step that the CPU lacks for this dtype
            return None
        precisions = {step[1] for step in steps} & {"float16", "bfloat16"}
        candidates = _candidates(name, ["float32", *sorted(precisions)], chain)
        return next((each for each in candidates if _same(codes, encode(each, probes))), None)


def _steps(term: Term) -> set[Term]:
    found, pending = set(), [term]
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += operands(step)
    return found


def _run(chain: Term, values: Tensor) -> Tensor:
    return evaluate(chain, {SCALED: values}, _CPU)


def _floats(bits: Tensor) -> Tensor:
    return bits.to(torch.int32).view(torch.float32)


def _probes(numbers: list[float]) -> Tensor:
    """Every boundary is a bf16 between 2^-20 and 2^17. Each probe comes first and second in a pair, for the packing."""
    exponents, mantissas = torch.arange(255, device=_CPU), torch.arange(128, device=_CPU)
    mentioned = torch.tensor(numbers, dtype=torch.float32, device=_CPU).abs().view(torch.int32)
    grid = torch.cat([exponents << 23, ((exponents[107:145, None] << 23) + (mantissas << 16)).flatten(), mentioned])
    magnitudes = _floats(torch.cat([(grid + nudge).clamp(0, 255 << 23) for nudge in _NUDGES]))
    infinity, nan = _floats(torch.tensor([255 << 23, _GPU_NAN], device=_CPU)).split(1)
    values = torch.cat([magnitudes, -magnitudes, infinity, -infinity, nan])
    others = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0), device=_CPU)]
    return torch.stack([values, others, others, values], 1).flatten()


def _candidates(name: str, precisions: list[str], chain: Term) -> Iterator[Encoding]:
    """The bounds, and the code of a NaN, are read from the chain's own results."""
    if name == "e2m1":
        code = int(_run(chain, _floats(torch.tensor([_GPU_NAN] * 2, device=_CPU)))[0]) % 8
        return (Encoding(name, precision, nan_as=E2M1_VALUES[code]) for precision in precisions)
    low, high = _run(chain, torch.tensor([-6e4, 6e4], dtype=torch.float32, device=_CPU)).float().tolist()
    choices = itertools.product(precisions, (None, low), (None, high), (False, True)[: 1 if name in LARGEST else 2])
    return (Encoding(name, *choice) for choice in choices)


def _same(codes: Tensor, expected: Tensor) -> bool:
    if codes.shape != expected.shape:
        return False
    both_nan = codes.float().isnan() & expected.float().isnan()
    return bool((both_nan | (codes.view(torch.uint8) == expected.view(torch.uint8))).all())
