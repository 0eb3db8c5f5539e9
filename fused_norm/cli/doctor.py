"""`fused-norm doctor`."""

import argparse
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Literal, NamedTuple
from unittest import mock

import torch

import fused_norm
from fused_norm.cli import terminal
from fused_norm.cli.errors import CommandError, cache_problem
from fused_norm.cli.hardware import driver_cuda, missing_gpu
from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS, Chip
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.building import build_problem
from fused_norm.ops.row_launcher import row_kernels
from fused_norm.ops.target import chip_name, dsl_problem, summarize
from fused_norm.program.library import add_norm

# The first version that works, and the first that does not.
VERSIONS = {
    "torch": ("2.11", None),
    "nvidia-cutlass-dsl": ("4.8.0", "5"),
    "apache-tvm-ffi": ("0.1.11", None),
    "transformers": ("5.17", "6"),
}
_TRIAL_WIDTH = 512


class Finding(NamedTuple):
    state: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def run(arguments: argparse.Namespace) -> None:
    failed = []
    for finding in _examine():
        terminal.show(f"{finding.state:<4}  {finding.subject:<18}  {finding.text}")
        failed += [finding.subject] * (finding.state == "FAIL")
    if failed:
        raise CommandError(f"these checks failed: {', '.join(failed)}")


def _examine() -> Iterator[Finding]:
    yield from map(check_package, VERSIONS)
    driver, broken_dsl = driver_cuda(), dsl_problem()
    yield Finding("FAIL", "CuTe DSL", broken_dsl) if broken_dsl else check_dsl_cuda(_dsl_cuda(), driver)
    yield (gpu := check_gpu(driver))
    unwritable = cache_problem()
    yield Finding("FAIL" if unwritable else "ok", "kernel cache", unwritable or str(cache.cache_dir()))
    if not broken_dsl:
        yield (build := check_build(CHIPS[chip_name(torch.device("cuda")) if gpu.state == "ok" else "sm_90"]))
        if gpu.state == build.state == "ok":
            yield check_run("cuda")


def check_package(name: str) -> Finding:
    oldest, too_new = VERSIONS[name]
    remedy = f"pip install '{name}>={oldest}{f',<{too_new}' if too_new else ''}'"
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        problem = "not installed"
    else:
        if _numbers(version) >= _numbers(oldest) and not (too_new and _numbers(version) >= _numbers(too_new)):
            return Finding("ok", name, version)
        problem = f"{version} is not supported"
    if name == "transformers":
        return Finding("note", name, f"{problem}, and only the commands that take a MODEL need it: {remedy}")
    return Finding("FAIL", name, f"{problem}: {remedy}")


def check_dsl_cuda(dsl: str, driver: str | None) -> Finding:
    """Within one major version of CUDA, any driver runs compiled code."""
    if driver is None:
        return Finding("ok", "CuTe DSL", f"builds for CUDA {dsl}")
    if _numbers(dsl)[0] <= _numbers(driver)[0]:
        return Finding("ok", "CuTe DSL", f"builds for CUDA {dsl}, which a driver for CUDA {driver} runs")
    remedy = "update the NVIDIA driver"
    if _numbers(driver)[0] >= 12:
        remedy += f", or pip uninstall nvidia-cutlass-dsl-libs-cu{_numbers(dsl)[0]} and reinstall the one for cu12"
    return Finding("FAIL", "CuTe DSL", f"builds for CUDA {dsl}, and the driver is for CUDA {driver}: {remedy}")


def check_gpu(driver: str | None) -> Finding:
    if problem := missing_gpu(driver):
        return Finding("FAIL", "GPU", f"{problem} (explain and precompile need no GPU)")
    name, chip = torch.cuda.get_device_name(), chip_name(torch.device("cuda"))
    if chip not in CHIPS:
        return Finding("FAIL", "GPU", f"{name} is {chip} and keeps Inductor's code: use one of {', '.join(CHIPS)}")
    return Finding("ok", "GPU", f"{name}, {chip}")


def check_build(chip: Chip) -> Finding:
    """Into an empty cache, or an earlier build would hide a broken compiler."""
    (kernel,) = row_kernels(RowSpec(_TRIAL_WIDTH, add_norm(torch.bfloat16, y=torch.bfloat16)), chip)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FUSED_NORM_CACHE_DIR=folder):
        problem = build_problem(kernel)
    return Finding("FAIL" if problem else "ok", "trial build", problem or f"a row kernel for {chip.name}")


def check_run(device: str) -> Finding:
    def add_norm(x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x + residual, [_TRIAL_WIDTH], eps=1e-6)

    try:
        inputs = [torch.randn(64, _TRIAL_WIDTH, device=device) for _ in range(2)]
        # So small a norm could be timed as no faster.
        with fused_norm.record() as report, fused_norm.config.patch(force=True):
            output = torch.compile(add_norm, backend=fused_norm.fused_norm_backend)(*inputs)
        is_right = torch.allclose(output, add_norm(*inputs), atol=1e-4)
    except Exception as error:
        remedy = "mend what failed above, and check that torch.compile works without fused-norm"
        return Finding("FAIL", "trial run", f"{summarize(getattr(error, 'inner_exception', error))}: {remedy}")
    if not any(site.fused for site in report.sites):
        reason = report.sites[0].reason if report.sites else "none was compiled; is TORCHDYNAMO_DISABLE set?"
        return Finding("FAIL", "trial run", f"a norm was not fused: {reason}")
    if not is_right:
        return Finding("FAIL", "trial run", "a fused norm gave a wrong result: please report it")
    return Finding("ok", "trial run", "a norm compiles, fuses and agrees with eager")


def _dsl_cuda() -> str:
    import cutlass

    return f"{cutlass.CUDA_VERSION.major}.{cutlass.CUDA_VERSION.minor}"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])
