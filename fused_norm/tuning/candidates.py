"""Builds, checks and times our candidates for one site, on random inputs of its sizes."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.ops import definition
from fused_norm.ops.attention import AttentionCall
from fused_norm.ops.building import Kernel, build_problem_for
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.ops.gemm.samples import sample_arguments
from fused_norm.ops.rows import RowsCall
from fused_norm.ops.rows import rows as rows_op
from fused_norm.ops.target import Target
from fused_norm.tuning.stock import random_like

log = logging.getLogger(__name__)

_SCRATCH = "partials", "maxima"  # outputs whose contents depend on the config
_TOLERANCE = 0.01  # a sum in another order moves the odd value by one rounding


class Candidate(NamedTuple):
    config: tuple[int, ...]
    kernels: Sequence[Kernel]
    prepare: Callable[[], tuple[Callable[[], Any], bool]]  # gives the launch, and whether its result is right


def for_op(op: Any, call: Any, configs: Sequence[tuple[int, ...]], target: Target) -> Iterator[Candidate]:
    """`call` has fake tensors. What it can update in place, it does."""
    real = sample_of(call)
    expected = definition.run(op, real, chip=None)

    def prepare(configured: Any) -> tuple[Callable[[], Any], bool]:
        launch = partial(definition.run, op, configured, target.chip_to_run, getattr(call, "updatable", ()))
        return launch, all(agree(each, expected[name]) for name, each in launch().items() if name not in _SCRATCH)

    for config in configs:
        configured = real._replace(config=config) if config else real
        yield Candidate(config, configured.kernels(target.chip), partial(prepare, configured))


def sample_of(call: Any) -> Any:
    """Random, but no two tokens go to one position, and attention skips none."""
    real = type(call)(*compat.tree_map_only(Tensor, random_like, tuple(call)))
    if (positions := getattr(real, "positions", None)) is not None:
        positions.copy_(torch.arange(len(positions)))
    if isinstance(real, AttentionCall) and real.mask:
        real.mask[2].fill_(max(real.keys.shape[2], real.mask[0].shape[3]))
    return real


def for_gemm(
    spec: GemmSpec, configs: Iterable[GemmConfig], rows: int, target: Target, rest: RowsCall | None = None
) -> Iterator[Candidate]:
    """Each with the row kernel's launch for the `rest`."""
    following = list(for_op(rows_op, rest, [()], target)) if rest else []

    def prepare(config: GemmConfig) -> tuple[Callable[[], Any], bool]:
        gemm, arguments = OurGemm(spec, config), sample_arguments(spec, config, rows, target.device)
        launch: Callable[[], Any] = partial(gemm.launcher(None if target.emulated else target.chip), *arguments)
        launch()
        ours = [each.clone() for each in arguments.outputs]
        gemm.launcher(None)(*arguments)
        steps = [(launch, all(map(agree, ours, arguments.outputs))), *(each.prepare() for each in following)]
        return lambda: [step() for step, _ in steps], all(is_right for _, is_right in steps)

    for config in configs:
        kernels = [*OurGemm(spec, config).kernels(target.chip), *(one for each in following for one in each.kernels)]
        yield Candidate(config.to_numbers(), kernels, partial(prepare, config))


def microseconds(candidate: Candidate, target: Target) -> float | None:
    """`None` if it cannot be built or launched, or gives a wrong result."""
    if build_problem_for(target, candidate.kernels):
        return None
    try:
        launch, is_right = candidate.prepare()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # the driver refuses a block that needs too many registers
        log.info("the config %s does not launch", candidate.config, exc_info=True)
        return None
    if not is_right:
        log.warning(
            "the config %s of %s gives a wrong result; please report it", candidate.config, candidate.kernels[0]
        )
        return None
    return compat.microseconds(launch, target.device)


def agree(ours: Tensor, expected: Tensor) -> bool:
    if ours.itemsize == 1:
        return bool((ours.view(torch.uint8) != expected.view(torch.uint8)).float().mean() <= _TOLERANCE)
    ours, expected = ours.float(), expected.float()
    size = expected.abs().nan_to_num(0, 0).mean() + expected.abs()
    return bool(
        (
            ((ours - expected).abs() <= 5 * _TOLERANCE * size) | (ours == expected) | ours.isnan() & expected.isnan()
        ).all()
    )
