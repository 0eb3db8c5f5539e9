"""GPU time from CUDA-graph replays, with the contenders taking turns, and peak memory."""

import functools
import random
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

Contenders = dict[str, Callable[..., Any]]
ROUNDS = 9


def microseconds(contenders: Contenders, input_sets: Sequence[tuple], calls: int, rounds: int = ROUNDS) -> dict:
    """The median time of one call. Inputs and outputs rotate, so that large ones come from memory and not from L2."""
    for fn in contenders.values():
        for inputs in input_sets[:2]:
            fn(*inputs)
    graphs = {name: _capture(fn, input_sets, calls) for name, fn in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order = random.Random(0)  # at the power limit, a contender's clock depends on what ran before it
    for _ in range(rounds):
        for name in order.sample(list(graphs), len(graphs)):
            samples[name].append(_replay_milliseconds(graphs[name][0]) * 1000 / calls)
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


def _capture(fn: Callable[..., Any], input_sets: Sequence[tuple], calls: int) -> tuple[torch.cuda.CUDAGraph, deque]:
    graph, outputs = torch.cuda.CUDAGraph(), deque[Any](maxlen=len(input_sets))
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):  # torch.cuda.graph would also collect garbage, which takes far longer
        graph.capture_begin()
        for call in range(calls):
            outputs.append(fn(*input_sets[call % len(input_sets)]))
        graph.capture_end()
    return graph, outputs


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _replay_milliseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def peak_bytes(fn: Callable[[], Any]) -> int:
    """With all that was allocated before, such as the weights."""
    torch.cuda.reset_peak_memory_stats()
    fn()
    return torch.cuda.max_memory_allocated()
