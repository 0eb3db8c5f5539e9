"""CUDA graphs for the loop. They leave their results in tensors that they are given, and so can share memory."""

import contextlib
import contextvars
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from fused_norm.compat import dynamo
from fused_norm.context_variables import bound
from fused_norm.ops.target import summarize

log = logging.getLogger(__name__)

Backend = Callable[..., Callable[..., Any]]

TURN = threading.RLock()  # while a thread captures, no other may draw random numbers or wait for the whole GPU

# For each stream: where its graphs are captured, and the latest, which keeps their pool of memory alive.
_captures: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}
_replayed: contextvars.ContextVar[list[torch.cuda.CUDAGraph]] = contextvars.ContextVar("replayed")


class Replayed:
    """Runs the same work once as it is, and on a GPU as a graph from then on."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_run = device, False
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, work: Callable[[], None]) -> None:
        if self._device.type != "cuda" or not self._has_run:
            work()
            self._has_run = True
        else:
            self._graph = self._graph or _captured(work)[0]
            self._graph.replay()


class CompiledStep:
    """Goes through Dynamo, whose guards notice a changed model, until that has led to a graph."""

    def __init__(self, function: Callable[..., None], backend: Backend | str, *arguments: Any) -> None:
        self._run = functools.partial(_compiled(function, backend), *arguments)
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self) -> None:
        if self._graphs:
            self._graphs[0].replay()
            return
        with bound(_replayed, self._graphs), dynamo.many_recompiles():  # all models share the function
            self._run()


@functools.cache
def _compiled(function: Callable[..., None], backend: Backend | str) -> Callable[..., None]:
    """With the same wrapper of the backend each time, or Dynamo would compile again."""
    inner = dynamo.lookup_backend(backend)

    @functools.wraps(inner)
    def compile_graph(gm: GraphModule, example_inputs: Any) -> Callable[..., Any]:
        can_be_captured = dynamo.stays_on_the_gpu(gm)
        compiled = inner(gm, example_inputs)
        return _Capturing(compiled) if can_be_captured else compiled

    return torch.compile(function, backend=compile_graph, fullgraph=True)


class _Capturing:
    """A compiled graph. Its capture serves a later call of `generate` too, if that gets the same memory."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled, self._has_run, self._has_failed = compiled, False, False
        self._latest: tuple[Any, torch.cuda.CUDAGraph, Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        # Triton tunes its kernels at their first run.
        if not (self._has_run and not self._has_failed and self._capture(inputs)):
            outputs, self._has_run = self._compiled(*inputs), True
            return outputs
        assert self._latest is not None
        _, graph, outputs = self._latest
        graph.replay()
        _replayed.get().append(graph)
        return outputs

    def _capture(self, inputs: tuple[Any, ...]) -> bool:
        key = torch.cuda.current_stream(), list(map(_identity, inputs))
        try:
            if self._latest is None or self._latest[0] != key:
                self._latest = key, *_captured(lambda: self._compiled(*inputs))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # such as an op that copies to the host
            log.warning("fused_norm.generate runs this model's step without a CUDA graph (%s)", summarize(error))
            self._has_failed = True
            _captured(torch.empty(1, device="cuda").zero_)  # no number can be drawn until a capture has ended well
        return not self._has_failed


def _identity(argument: Any) -> Any:
    """What a capture takes from it."""
    if not isinstance(argument, torch.Tensor):
        return argument
    if hasattr(argument, "__tensor_flatten__"):  # a quantized weight
        return [_identity(getattr(argument, name)) for name in argument.__tensor_flatten__()[0]]
    return (argument.data_ptr(), argument.shape, argument.stride()) if argument.is_cuda else argument.tolist()


def _captured(work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """With what `work` returned. `torch.cuda.graph` would wait for the GPU and empty the allocator's cache."""
    graph, replaying = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    stream, earlier = _captures.pop(replaying, None) or (torch.cuda.Stream(), None)  # a failure may spoil them
    with _in_turn_on(stream):
        graph.capture_begin(earlier.pool() if earlier else None, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
    _captures[replaying] = stream, graph
    return graph, result


@contextlib.contextmanager
def _in_turn_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """In torch 2.11, a capture starts by zeroing the offset of the random numbers that all replays read."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)
