"""CUDA graphs that live for one call of `generate`, so that none outlasts a change to the model."""

from collections.abc import Callable

import torch

# For each stream: where its graphs are captured, and the latest, which keeps their pool of memory alive.
_captures: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


class Replayed:
    """Runs `work` once as it is, and on a GPU as a graph from then on. It must leave its results in older tensors."""

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self._work, self._device = work, device
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._device.type != "cuda" or not self._has_run:
            self._work()
            self._has_run = True
        else:
            self._graph = self._graph or self._captured()
            self._graph.replay()

    def _captured(self) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would wait for the GPU and empty the allocator's cache."""
        graph, replaying = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        stream, earlier = _captures.get(replaying) or (torch.cuda.Stream(self._device), None)
        with torch.cuda.stream(stream):
            graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
            try:
                self._work()
            finally:
                graph.capture_end()
        _captures[replaying] = stream, graph
        return graph
