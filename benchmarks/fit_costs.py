"""Times our GEMM, cuBLAS and the row kernel, and prints the coefficients of `planning/cost_rule.py`."""

import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fused_norm.cli.timing import microseconds
from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.candidates import configs_for, skinny_config, stacked_configs
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.building import build_problem
from fused_norm.ops.direct import Arguments
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.ops.gemm.samples import sample_arguments
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.planning import cost_rule
from fused_norm.program.library import activation, add_norm, copy
from fused_norm.program.parts import deferred

BF16, HOPPER = torch.bfloat16, CHIPS["sm_90"]
ROWS = 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384
SKINNY_ROWS = 8, 32, 64
STACKED_ROWS = 96, 128, 192, 256, 384, 512
MOST_FLOPS = 2e12
MORE_THAN_L2 = 2**27  # bytes

_ADD_NORM = add_norm(BF16, BF16, BF16, y=BF16, h=BF16)
_FIRST = (2048, 1024), (2048, 2048), (8192, 2048), (4096, 4096), (1536, 576), (512, 768), (3072, 1536), (7168, 7168)
_PLAIN = (1024, 2048, 1024, 1024), (2048, 2048, 512, 512), (576, 576, 192, 192), (4096, 6144), (768, 2304), (6144, 6144)
_GATED = (1024, 3072), (2048, 8192), (576, 1536), (4096, 5632)

SPECS = [
    *(GemmSpec(BF16, k, (n,), deferred(_ADD_NORM).program) for k, n in _FIRST),
    *(GemmSpec(BF16, k, tuple(ns), copy(BF16), partials=-(-k // 256)) for k, *ns in _PLAIN),
    *(GemmSpec(BF16, k, (n,), activation("silu", BF16, True), 2, partials=-(-k // 256)) for k, n in _GATED),
]
Samples = list[tuple[Callable[[Sequence], float], float]]  # a prediction from coefficients, and the measured time


def main() -> None:
    kernels = [
        OurGemm(spec, config).kernels(HOPPER)[0]
        for spec in SPECS
        for rows in (*SKINNY_ROWS, *STACKED_ROWS)
        for config in configs_for(spec, rows)
    ]
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(build_problem, kernels, chunksize=1)
    samples: dict[str, Samples] = defaultdict(list)
    for spec in SPECS:
        for rows in SKINNY_ROWS:
            _measure_skinny(spec, rows, samples)
        for rows in STACKED_ROWS:
            _measure_stacked(spec, rows, samples)
        for rows in ROWS:
            if 2 * rows * spec.k * sum(spec.ns) * spec.products < MOST_FLOPS:
                _measure(spec, rows, samples)
    for name, each in samples.items():
        coefficients, error = fit(each, getattr(cost_rule, name))
        print(f"{name} = {', '.join(f'{value:.3g}' for value in coefficients)}  # mean error {error:.1%}")


def _measure(spec: GemmSpec, rows: int, samples: dict[str, Samples]) -> None:
    def rotating(launch: Callable, sets: list[Arguments]) -> Callable:
        return lambda index: launch(*sets[index])

    contenders, configs = {}, [each for each in configs_for(spec, rows) if not each.is_stacked]
    for config in configs:
        sets = [sample_arguments(spec, config, rows, "cuda") for _ in range(3)]
        contenders[config] = rotating(OurGemm(spec, config).launcher(HOPPER), sets)
    contenders["library"] = rotating(_library, sets)
    width = spec.ns[0]
    if spec.loaded:
        launch = row_launcher(RowSpec(width, _ADD_NORM), HOPPER.name)

        def then_norm(inputs: Sequence, outputs: Sequence, *_: object) -> None:
            h, _, y = outputs
            launch([(_library(inputs), width), *inputs[2:]], (y, h), rows, 1, (1e-6,))

        contenders["with norm"] = rotating(then_norm, sets)
    times = microseconds(contenders, [(0,), (1,), (2,)], calls=6, rounds=5)
    samples["_KERNEL"] += [(partial(cost_rule.kernel_time, spec, each, rows), times[each]) for each in configs]
    samples["_LIBRARY"].append((partial(cost_rule.library_time, rows, spec.k, width), times["library"]))
    if spec.loaded:
        after_library = partial(_after, times["library"], partial(cost_rule.pass_time, 8 * rows * width))
        samples["_PASS"].append((after_library, times["with norm"]))


def _measure_skinny(spec: GemmSpec, rows: int, samples: dict[str, Samples]) -> None:
    """In a layer, about half of the launches overlap with one of ours before them. So half do here."""
    config, tiny = skinny_config(spec, rows), torch.zeros(8, device="cuda")
    count = min(24, 2 + MORE_THAN_L2 // (2 * spec.k * spec.ns[0]))
    sets = [(sample_arguments(spec, config, rows, "cuda"),) for _ in range(count)]
    launch = OurGemm(spec, config, weights_are_settled=True).launcher(HOPPER)
    contenders = {
        "overlapping": lambda each: launch(*each),
        "apart": lambda each: (launch(*each), tiny.add_(1)),
        "between": lambda each: tiny.add_(1),
        "library": lambda each: _library(*each),
    }
    times = microseconds(contenders, sets, calls=24, rounds=5)
    ours = (times["overlapping"] + times["apart"] - times["between"]) / 2
    samples["_SKINNY"].append((partial(cost_rule.skinny_time, spec, config, rows), ours))
    library = partial(cost_rule.skinny_library_time, rows, spec.k, spec.ns[0])
    samples["_SKINNY_LIBRARY"].append((library, times["library"]))


def _measure_stacked(spec: GemmSpec, rows: int, samples: dict[str, Samples]) -> None:
    for config in stacked_configs(spec, rows):
        count = min(12, 2 + MORE_THAN_L2 // (2 * spec.k * sum(spec.weight_ns)))
        sets = [sample_arguments(spec, config, rows, "cuda") for _ in range(count)]
        launch = OurGemm(spec, config, weights_are_settled=True).launcher(HOPPER)
        time = microseconds({"ours": launch}, sets, calls=12, rounds=5)["ours"]
        samples["_STACKED"].append((partial(cost_rule.stacked_time, spec, config), time))


def _library(inputs: Sequence, *_: object) -> torch.Tensor:
    (a, _), (weight, _), *_ = inputs
    return a @ weight.T


def _after(earlier: float, predict: Callable[[Sequence], float], coefficients: Sequence) -> float:
    return earlier + predict(coefficients)


def fit(samples: Samples, start: Sequence[float]) -> tuple[list[float], float]:
    """Least relative error, with outliers counting linearly. Fitting logarithms keeps the coefficients positive."""
    logarithms = torch.tensor(start, dtype=torch.float64).log().requires_grad_()
    optimizer = torch.optim.LBFGS([logarithms], max_iter=50, line_search_fn="strong_wolfe")

    def errors() -> torch.Tensor:
        coefficients = logarithms.exp().unbind()
        return torch.stack([torch.as_tensor(predict(coefficients) / time).double().log() for predict, time in samples])

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        total = (errors().square() + 0.03**2).sqrt().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return logarithms.exp().tolist(), errors().abs().mean().item()


if __name__ == "__main__":
    main()
