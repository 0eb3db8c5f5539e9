"""What AOTAutograd's partitioner will do with a joint graph."""

import torch
from torch._functorch import config as functorch_config
from torch._functorch.compile_utils import fx_graph_cse
from torch.fx import Graph, Node


def is_tangent(node: Node) -> bool:
    """The gradient of one of the forward's outputs."""
    return node.op == "placeholder" and "tangents" in str(node.target)


def gradients(graph: Graph) -> set[Node]:
    """Those of the forward's outputs, and all that is computed from them. An inference graph has none."""
    found = set(filter(is_tangent, graph.find_nodes(op="placeholder")))
    for node in graph.nodes if found else ():
        if node in found:
            found.update(node.users)
    return found


def simplified(graph: Graph) -> Graph:
    """Takes the partitioner's first steps early, so that what forward and backward both compute is one node."""
    module = graph.owning_module
    assert module is not None
    graph.eliminate_dead_code()
    if functorch_config.cse:
        module.graph = fx_graph_cse(graph)
    return module.graph


def recomputes_unknown_ops(graph: Graph) -> bool:
    """To meet a memory budget, the partitioner takes every op but PyTorch's own GEMMs and attention for free."""
    budgets = [functorch_config.activation_memory_budget]
    for node in graph.nodes:
        budgets += node.meta.get("memory_budget"), node.meta.get("custom", {}).get("_region_activation_memory_budget")
    is_eager_to = functorch_config.aggressive_recomputation or not functorch_config.ban_recompute_not_in_allowlist
    return is_eager_to or any(budget is not None and budget < 1 for budget in budgets)


def is_in_a_custom_forward() -> bool:
    """That of a `torch.autograd.Function`, which turns off forward-mode gradients too, unlike `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
