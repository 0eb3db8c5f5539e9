"""Every private PyTorch name that this package touches, and the differences between the supported versions.

`fused_norm.support` checks the names in all modules here at import. Ask for one that only some versions have with
`hasattr` or `getattr`.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.utils import counters
from torch._guards import CompileContext, TracingContext, tracing
from torch._inductor import config as inductor_config
from torch._inductor import constant_folding, custom_graph_pass, freezing_utils, ir, lowering
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.output_code import MockFXGraphCacheOutput
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.virtualized import NullHandler, V
from torch._logging import trace_structured
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import make_contiguous_strides_for as contiguous_strides
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_structure, tree_unflatten

__all__ = [
    "CustomGraphPass",
    "HigherOrderOperator",
    "OpOverload",
    "V",
    "contiguous_strides",
    "inductor_config",
    "ir",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
]

CompileFx = Callable[..., Any]

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_compile_fx = torch._inductor.compile_fx
_constant_floats: set[str] = set()

# Raises unless the arguments still have the names by which our hook takes them.
inspect.signature(_compile_fx.compile_fx).bind(model_=..., example_inputs_=..., inner_compile=..., config_patches=...)


def compile_fx(gm: GraphModule, example_inputs: Sequence[Any], **kwargs: Any) -> Any:
    return _compile_fx.compile_fx(gm, example_inputs, **kwargs)


@contextlib.contextmanager
def outside_of_compilation() -> Iterator[None]:
    """Lets a pass compute on real tensors, and compile another graph."""
    with unset_fake_temporarily(), tracing(None), V.set_fake_mode(NullHandler()), torch.no_grad():
        yield


def compile_with_stock(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
    patches = {"fused_norm": False, "post_grad_custom_pre_pass": None, "triton.cudagraphs": False, "freezing": False}
    with V.set_aot_compilation(False):
        return compile_fx(gm, example_inputs, config_patches=patches | {"cpp_wrapper": False})


def microseconds(fn: Callable[[], Any], device: torch.device) -> float:
    """Under a CUDA graph, or the host's time would count for small sizes."""
    with torch.cuda.device(device):
        fn()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=_stream_for_timing(device), capture_error_mode="thread_local"):
            fn()
        return 1000 * benchmarker.benchmark_gpu(graph.replay)


@functools.cache
def _stream_for_timing(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def is_frozen(tensor: Any) -> bool:
    return freezing_utils.is_frozen_param(tensor) and not isinstance(tensor, FakeTensor)


def add_frozen(gm: GraphModule, tensor: torch.Tensor, like: Node) -> Node:
    """At the graph's insertion point."""
    stand_in = gm.graph.call_function(torch.ops.aten.clone.default, (like,))
    stand_in.meta.update(like.meta)
    following = stand_in.next
    with freezing_utils.enter_freezing():
        constant_folding.replace_node_with_constant(gm, stand_in, tensor)
    return following.prev


def drop_unread_frozen(gm: GraphModule) -> None:
    read = {node.target for node in gm.graph.find_nodes(op="get_attr")}
    for name, tensor in list(gm.named_buffers(recurse=False, remove_duplicate=False)):
        if is_frozen(tensor) and name not in read:
            delattr(gm, name)
    gm.recompile()


def stock_backend(mode: str | None, options: dict[str, Any]) -> Any:
    """What `torch.compile` itself builds from these arguments, with its checks and its errors."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


class _Chain(CustomGraphPass):
    def __init__(self, *passes: Any) -> None:
        self.passes = passes

    def __call__(self, graph: Graph) -> None:
        for graph_pass in self.passes:
            graph_pass(graph)

    def uuid(self) -> Any:
        uuids = tuple(each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.passes)
        return uuids if all(uuids) else None


class _Sort(CustomGraphPass):
    """A replaced pattern may leave nodes out of order, and Inductor sorts them only after the custom passes."""

    def __call__(self, graph: Graph) -> None:
        stable_topological_sort(graph)

    def uuid(self) -> Any:
        return "sort"


def _passes_in(hook: Any) -> tuple[Any, ...]:
    if isinstance(hook, _Chain):
        return hook.passes
    return tuple(hook) if isinstance(hook, list | tuple) else () if hook is None else (hook,)


def append_pass(hook: Any, graph_pass: CustomGraphPass) -> Any:
    """A value for a custom-pass hook that runs what `hook` held, then `graph_pass` on the sorted graph."""
    passes = (*_passes_in(hook), _Sort(), graph_pass)
    return passes if hasattr(custom_graph_pass, "get_custom_graph_passes") else _Chain(*passes)  # 2.11 takes no list


def run_post_grad_passes(gm: GraphModule, example_inputs: Sequence[Any], is_inference: bool) -> None:
    """Inductor's steps from a forward graph up to, and without, lowering."""
    _compile_fx.view_to_reshape(gm)
    with torch.no_grad():
        fake_mode = _compile_fx.fake_tensor_prop(gm, example_inputs)
    with V.set_fake_mode(fake_mode):
        _compile_fx._recursive_post_grad_passes(gm, is_inference=is_inference)


def never_called() -> Any:
    """A compiled graph for AOTAutograd to wrap, where only compiling is of interest."""
    return MockFXGraphCacheOutput()


def leave_note(prefix: str, note: str) -> None:
    """Stores text with the graph being compiled: Inductor caches a graph's counters and adds them again on a hit."""
    counters["inductor"][prefix + note] += 1


def take_notes(prefix: str) -> Iterator[str]:
    inductor = counters["inductor"]
    for key in [key for key in inductor if key.startswith(prefix)]:
        yield from [key.removeprefix(prefix)] * inductor.pop(key)


def lowered_copy(x: Any) -> Any:
    return lowering.clone(x)


def register_lowering(op: OpOverload) -> Callable[..., Any]:
    return lowering.register_lowering(op, type_promotion_kind=None)


def is_fallback(op: OpOverload) -> bool:
    """Whether Inductor calls the op as it is, in place of generating code for it."""
    return op in lowering.fallbacks or op not in lowering.lowerings


def is_input(lowered: Any) -> bool:
    return lowered.get_name() in V.graph.graph_inputs or lowered.get_name() in V.graph.constants


def is_untouched_input(lowered: Any) -> bool:
    """By the nodes that have been lowered so far."""
    return is_input(lowered) and lowered.get_name() not in V.graph.mutated_buffers


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def mutates(op: Any) -> bool:
    """FSDP frees storage with an op whose schema does not say so."""
    return isinstance(op, OpOverload) and (op._schema.is_mutable or op._name == "inductor::resize_storage_bytes_")


def root_wrapper(wrapper: Any) -> Any:
    while hasattr(wrapper, "parent_wrapper"):
        wrapper = wrapper.parent_wrapper
    return wrapper


def is_cpp(wrapper: Any) -> bool:
    return isinstance(wrapper, CppWrapperCpu)


def with_settings_for_cpp() -> contextlib.AbstractContextManager[Any]:
    """Inductor leaves them out for a backward, where `cpp_wrapper` was given as an option."""
    return inductor_config.patch(_compile_fx.get_cpp_wrapper_config() if inductor_config.cpp_wrapper else {})


def is_ahead_of_time() -> bool:
    return V.aot_compilation is True


def cpp_compiler() -> str:
    return get_cpp_compiler()


def raw_stream_getter() -> Callable[[int], int]:
    return torch._C._cuda_getCurrentRawStream


def capture_getter() -> Callable[[], bool]:
    return torch._C._cuda_isCurrentStreamCapturing


def carved_out_multiprocessors() -> int:
    """That the user keeps free of persistent GEMMs, for collectives."""
    return torch._C._get_sm_carveout_experimental() or 0


def current_device() -> int:
    return torch._C._cuda_getDevice()


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`empty_strided` on the current device, without the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def is_intercepted() -> bool:
    """Whether a dispatch mode, a `torch.func` transform, forward-mode AD or a tracer has to see every op."""
    is_watched = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    is_traced = torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    return bool(is_watched or is_traced or forward_ad._current_level >= 0)


def guard_on(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether others have the same types, dtypes, devices, sizes, strides and `requires_grad`, and dispatch keys."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def lacks_own_memory(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor() or torch._C._functorch.is_legacy_batchedtensor(tensor)


def reshaped(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """For a kernel's own result, which autograd must not take for a view."""
    return tensor if tensor.shape == tuple(shape) else torch.ops.aten._unsafe_view(tensor, shape)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def debug_dir() -> Path | None:
    """This graph's folder under `TORCH_COMPILE_DEBUG`."""
    path = getattr(V.debug, "_path", None) if inductor_config.trace.enabled else None
    return Path(path) if path else None


def trace_artifact(name: str, encoding: str, payload: Callable[[], str]) -> None:
    trace_structured("artifact", metadata_fn=lambda: {"name": name, "encoding": encoding}, payload_fn=payload)


def is_tracing_to_file() -> bool:
    return any(getattr(handler, "root_dir", True) for handler in torch._logging._internal.trace_log.handlers)


def sizes_marked_dynamic() -> Iterator[torch.SymInt]:
    """Those that the user has promised stay symbolic. Specialising one of them is an error."""
    return (size for size, constraint in _constrained_sizes() if not constraint.warn_only)


def sizes_seen_to_change() -> Iterator[torch.SymInt]:
    """Having a symbol of its own does not show that: AOTAutograd gives one to each size of a weight that it saved."""
    return (size for size, constraint in _constrained_sizes() if constraint.warn_only)


def _constrained_sizes() -> Iterator[tuple[torch.SymInt, Any]]:
    context = TracingContext.try_get()
    shape_env = context.fake_mode.shape_env if context and context.fake_mode else None
    for tracked in getattr(shape_env, "tracked_fakes", None) or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if isinstance(size, torch.SymInt) and constraint is not None:
                yield size, constraint


def is_near_recompile_limit() -> bool:
    compile_id = CompileContext.current_compile_id()
    return compile_id is not None and (compile_id.frame_compile_id or 0) >= torch._dynamo.config.recompile_limit // 2


def restart_with_constant_floats(values: Sequence[Any]) -> None:
    """Raises to make Dynamo trace the frame again, if any of `values` is a Python float that it left dynamic."""
    names = {str(each.node.expr) for each in values if isinstance(each, torch.SymFloat) and each.node.hint is not None}
    names = {name for name in names if not TensorifyState.should_specialize(name)}
    if names and CompileContext.current_compile_id():
        _constant_floats.update(names)
        TensorifyState.force_specializations.update(names)
        raise TensorifyScalarRestartAnalysis


def forget_empty_sources(gm: torch.nn.Module) -> None:
    """Making a cache key leaves a copied graph with this attribute, by which a second compile takes it for Dynamo's."""
    if vars(gm).get("_param_name_to_source", ...) is None:
        del vars(gm)["_param_name_to_source"]


def signature_restorer(gm: torch.nn.Module) -> Callable[[], None]:
    """Inductor flattens a graph's inputs and results in place, and only that compile's wrapper knows their form."""
    if not isinstance(gm, GraphModule):
        return lambda: None
    codegen, structure = gm.graph._codegen, tree_structure(gm.graph.output_node().args)

    def restore() -> None:
        output = gm.graph.output_node()
        if gm.graph._codegen is not codegen or tree_structure(output.args) != structure:
            output.args = tree_unflatten(tree_leaves(output.args), structure)
            gm.graph.set_codegen(codegen)
            gm.recompile()

    return restore


def forget_constant_floats() -> None:
    """Dynamo would otherwise specialise floats of the same names in every later compile, whatever its backend."""
    if not isinstance(sys.exception(), TensorifyScalarRestartAnalysis):  # the frame is about to be traced once more
        TensorifyState.force_specializations.difference_update(_constant_floats)
        _constant_floats.clear()
