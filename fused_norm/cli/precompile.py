"""`fused-norm precompile`."""

import argparse
import os
from collections.abc import Collection
from dataclasses import replace

from fused_norm.cli import hardware, terminal
from fused_norm.cli.errors import CommandError, cache_problem
from fused_norm.cli.workload import Workload
from fused_norm.kernels import cache
from fused_norm.ops.build_ahead import Orders
from fused_norm.ops.building import Kernel, build_problem
from fused_norm.ops.target import dsl_problem
from fused_norm.passes.findings import Findings


def run(arguments: argparse.Namespace) -> None:
    if problem := dsl_problem() or cache_problem():
        raise CommandError(problem)
    workload, chip = Workload.from_arguments(arguments), hardware.chosen_chip(arguments)
    workload.announce(chip)
    kernels = kernels_of(workload, chip, arguments.dynamic)
    built = build_all(kernels, arguments.jobs or len(os.sched_getaffinity(0)))
    terminal.show(f"kernels in {cache.cache_dir()}: {built} built, {len(kernels) - built} already there")


def kernels_of(workload: Workload, chip: str, dynamic: bool) -> list[Kernel]:
    findings = Findings(wants_kernels=True)
    workload.trace(chip, findings)  # torch.compile takes the first shape as static, even if others follow
    if dynamic:
        if workload.inputs.tokens == 1 and not workload.sizes.cached:  # 1 is never dynamic
            workload = replace(workload, sizes=replace(workload.sizes, tokens=2))
        workload.trace(chip, findings, dynamic=True)
    return list(findings.kernels)


def build_all(kernels: Collection[Kernel], jobs: int) -> int:
    """Returns how many were not in the cache yet. One that fails does not stop the others."""
    with Orders(jobs) as orders:
        for kernel in kernels:
            orders.add(kernel)
        missing = len(orders.missing)
        if failed := orders.collect(shows_progress_in_a_log=True):
            raise CommandError(f"{len(failed)} of {len(kernels)} kernels failed; {build_problem(failed[0])}")
    return missing
