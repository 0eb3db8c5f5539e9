"""GEMM -> add -> RMSNorm -> GEMMs: beside QuACK on large shapes, and beside stock Inductor over many."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.utils import fresh_cache

import fused_norm
from benchmarks import card
from benchmarks.kernels.rows import add_rms_norm, both_backends
from fused_norm.cli.timing import Contenders, microseconds
from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.planning.costs import Costs
from fused_norm.program.library import copy

SWEEP_ROWS = 1, 7, 48, 64, 200, 700, 1300, 2500, 5000, 11000, 32768
QUACK_TILES = (128, 192, True), (128, 256, False), (128, 128, True)  # rows, columns, ping-pong


def norm(a: Tensor, first: Tensor, residual: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    return add_rms_norm(F.linear(a, first), residual, gamma)


def projected(a: Tensor, first: Tensor, residual: Tensor, gamma: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    y, h = norm(a, first, residual, gamma)
    return *(F.linear(y, weight) for weight in weights), h


def gated(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    gate, up, h = projected(*inputs)
    return F.silu(gate) * up, h


# The function, and its weights' widths in eighths of the case's.
FORMS = {"norm": (norm, ()), "plain": (projected, (8,)), "qkv": (projected, (8, 1, 1)), "gated": (gated, (8, 8))}


def input_sets(form: str, rows: int, depth: int, width: int, next_width: int) -> list[tuple]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def weight(width: int, depth: int) -> Tensor:
        return random(width, depth).mul_(depth**-0.5)

    def inputs() -> tuple[Tensor, ...]:
        weights = (weight(next_width * eighths // 8, width) for eighths in FORMS[form][1])
        return random(rows, depth), weight(width, depth), random(rows, width), random(width), *weights

    return [inputs() for _ in range(3)]


def beside_quack(rows: int, depth: int, width: int, next_width: int) -> dict:
    """Also each of the two GEMMs alone, with no epilogue, as our time over cuBLAS's."""
    sets, quack = input_sets("plain", rows, depth, width, next_width), _quack_chains()
    alone = {"first": (0, 1), "second": (2, 4)}  # where the operands are among the inputs
    pairs = {name: _plain_gemms(*(sets[0][index] for index in at), *at) for name, at in alone.items()}
    for chain in quack.values():  # they compile at their first call and tune nothing
        chain(*sets[0])
    with card.exclusive():
        times = microseconds(both_backends(projected) | quack, sets, calls=6, rounds=41)
        plain = {name: microseconds(pair, sets, calls=6, rounds=21) for name, pair in pairs.items()}
    best = min(times[name] for name in quack)
    return {
        "ours": times["ours"],
        "inductor": times["inductor"],
        "quack": best,
        "speed-up": round(times["inductor"] / times["ours"], 3),
        "ours/quack": round(times["ours"] / best, 3),
        **{f"{name} GEMM/cuBLAS": round(pair["ours"] / pair["cublas"], 3) for name, pair in plain.items()},
    }


def sweep(form: str, depth: int, width: int, next_width: int, shapes: str) -> dict:
    """Speed-up over stock with default settings. `*` marks a graph in which our GEMM was declined."""
    contenders, results = both_backends(FORMS[form][0], dynamic=False if shapes == "static" else None), {}
    # Inductor keeps its timed choices of padding in one file, where cases that run together lose each other's entries.
    # The two backends could then be given different graphs.
    with card.exclusive(), fresh_cache():
        for rows in reversed(SWEEP_ROWS):
            sets = input_sets(form, rows, depth, width, next_width)
            if shapes == "dynamic":
                for inputs in sets:
                    for tensor in inputs[0], inputs[2]:
                        torch._dynamo.maybe_mark_dynamic(tensor, 0)
            with fused_norm.record() as report:
                gigaflops = 2e-9 * rows * width * (depth + next_width)
                times = microseconds(contenders, sets, calls=3 if gigaflops > 200 else 12, rounds=25)
            declined = any(not site.absorbed & {"gemm", "next_gemm"} for site in report.sites)
            results[f"{rows} rows"] = f"{times['inductor'] / times['ours']:.2f}{'*' * declined}"
    return dict(reversed(results.items()))


def _plain_gemms(a: Tensor, weight: Tensor, a_index: int, weight_index: int) -> Contenders:
    spec = GemmSpec(a.dtype, a.shape[1], (weight.shape[0],), copy(a.dtype))
    launch = OurGemm(spec, Costs().fastest(spec, len(a))).launcher(CHIPS["sm_90"])

    def ours(*inputs: Tensor) -> Tensor:
        out = a.new_empty(len(a), len(weight))
        launch([(inputs[a_index], spec.k), (inputs[weight_index], spec.k)], [out], len(a), 1, (1.0, 1.0, 1.0, 0.0))
        return out

    return {"cublas": lambda *inputs: F.linear(inputs[a_index], inputs[weight_index]), "ours": ours}


def _quack_chains() -> Contenders:
    let_quack_hash_the_dsl()
    from quack.gemm_config import GemmConfig
    from quack.gemm_interface import gemm_norm_act, gemm_rms

    def chain(config: Any, a: Tensor, first: Tensor, residual: Tensor, gamma: Tensor, second: Tensor) -> tuple:
        h = torch.empty_like(residual)
        scaled, rstd = gemm_rms(a, first.T, residual, gamma, premult_out=h, config=config)
        return gemm_norm_act(scaled, second.T, rstd, config=config)[1], h

    return {
        f"quack {m}x{n}": partial(chain, GemmConfig(tile_m=m, tile_n=n, pingpong=turns, is_dynamic_persistent=False))
        for m, n, turns in QUACK_TILES
    }


@cache
def let_quack_hash_the_dsl() -> None:
    """QuACK 0.6.5's cache key fails on the helpers of newer DSLs. Their names will do; its kernels are unchanged."""
    from quack.gemm_runtime import identity

    own_key: Callable[..., Any] = identity.semantic_value_key

    def key(thing: Any, *args: Any, **kwargs: Any) -> Any:
        module = str(getattr(thing, "__module__", ""))
        is_helper = callable(thing) and module.startswith("cutlass")
        return (module, getattr(thing, "__qualname__", "")) if is_helper else own_key(thing, *args, **kwargs)

    identity.semantic_value_key = key
