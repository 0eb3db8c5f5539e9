"""Families of the survey, picked by a seed, with the survey's layers and inputs but seeded values."""

import hashlib
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_norm
from benchmarks import card
from benchmarks.survey import groups
from benchmarks.survey.count import count_norms
from benchmarks.survey.summary import NORM_KINDS
from benchmarks.survey.trace import describe
from benchmarks.survey.zeros import copy_with
from fused_norm.cli.timing import Contenders, microseconds

COUNT = 20
_SEED = 0
_MOST_WEIGHT_BYTES = 12 * 2**30  # the cases share the GPU's memory while they compile
_ROUNDS = 21


def in_line_for(place: int) -> list[groups.Family]:
    """Drawn from the names, so that a family which another version adds moves no other."""

    def lot(family: groups.Family) -> int:
        return int.from_bytes(hashlib.sha256(f"{_SEED} {family.group}/{family.name}".encode()).digest())

    everyone = (family for group in groups.GROUP_NAMES for family in groups.families_of(group))
    return sorted((family for family in everyone if lot(family) % COUNT == place), key=lot)


@torch.no_grad()
def beside_stock(place: int) -> dict:
    """The first family in line that has a norm, fits, and runs under stock Inductor."""
    passed_over = []
    for family in in_line_for(place):
        try:
            group, model = _built(family)
            with card.exclusive():
                stock, ours = _compiled(group, model)
                expected = stock()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            passed_over.append(f"{family.name} ({describe(error)[:60]})")
            continue
        return {"family": "/".join(family), **_compared(stock, ours, expected), "passed over": ", ".join(passed_over)}
    raise LookupError(f"no family runs: {passed_over}")


def _built(family: groups.Family) -> tuple[groups.Group, nn.Module]:
    model = (group := groups.load(family.group)).build(family.name)
    if (size := sum(each.nbytes for each in model.parameters())) > _MOST_WEIGHT_BYTES:
        raise MemoryError(f"{size >> 30} GiB of weights")
    if not count_norms(group, model):
        raise LookupError("no norm")
    return group, model


def _compiled(group: groups.Group, model: nn.Module) -> list[Callable[[], Any]]:
    torch.manual_seed(0)
    model = copy_with(model, _seeded)
    inputs = tree_map_only(Tensor, _varied, group.inputs(model, groups.ROWS, "cuda"))
    backends: Any = "inductor", fused_norm.fused_norm_backend
    return [partial(torch.compile(model, backend=each, dynamic=False), **inputs) for each in backends]


def _seeded(like: Tensor) -> Tensor:
    tensor = torch.zeros_like(like, device="cuda")
    if not like.is_floating_point():
        return tensor
    return tensor.normal_(0, 0.02) if like.ndim > 1 else tensor.uniform_(0.5, 1)


def _varied(given: Tensor) -> Tensor:
    """Zeros would run faster. Integers say where things lie, and stay."""
    return torch.randn_like(given) if given.is_floating_point() and not given.any() else given


def _compared(stock: Callable[[], Any], ours: Callable[[], Any], expected: Any) -> dict:
    contenders = {"inductor": stock, "ours": ours}
    with card.exclusive(), fused_norm.record() as report:
        first, theirs = (next(filter(torch.is_tensor, tree_leaves(each))) for each in (ours(), expected))
        first, theirs = (each.flatten()[: 2**24].float() for each in (first, theirs))
        distance = float((first - theirs).norm() / theirs.norm())
        is_captured = not any(map(_waits_for_the_gpu, contenders.values()))
        times = microseconds(contenders, [()], calls=1, rounds=_ROUNDS) if is_captured else _uncaptured(contenders)
    norms = [site for site in report.sites if site.kind in NORM_KINDS]
    return times | {
        "speed-up": round(times["inductor"] / times["ours"], 3),
        "CUDA graph": is_captured,
        "fused": f"{sum(site.fused for site in norms)}/{len(norms)}",
        "distance": f"{distance:.1e}",
    }


def _waits_for_the_gpu(fn: Callable[[], Any]) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        fn()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _uncaptured(contenders: Contenders) -> dict:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(_ROUNDS):
        for name in order.sample(list(contenders), len(contenders)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            contenders[name]()
            start.record()
            contenders[name]()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1000)
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}
