"""Checks a function's gradients under our passes, and reads what became of its backward."""

import torch
from helpers import assert_contract, in_float64, rand, trace
from torch.utils._pytree import tree_leaves

from fused_norm.ops.norm_backward import norm_backward
from fused_norm.program.ir import Program


def gradients(run, inputs, frozen=()):
    leaves = [
        each.detach().requires_grad_(each.is_floating_point() and at not in frozen) for at, each in enumerate(inputs)
    ]
    with torch.enable_grad():
        outputs = tree_leaves(run(*leaves))
        torch.manual_seed(1)
        directions = [rand(*output.shape).to(output) for output in outputs]
        return torch.autograd.grad(outputs, [each for each in leaves if each.requires_grad], directions)


def checked(fn, *inputs, frozen=(), runner=trace, **settings):
    """The run, and our backward nodes in it."""
    runs = []

    def compiled(*leaves):
        runs.append(runner(fn, *leaves, **settings))
        return runs[0].output

    ours = gradients(compiled, inputs, frozen)
    assert_contract(ours, gradients(fn, inputs, frozen), gradients(fn, in_float64(inputs), frozen))
    return runs[0], calls(runs[0].graphs[-1:], norm_backward)


def calls(graphs, *targets):
    return [node for graph in graphs for node in graph.nodes if node.target in targets]


def program_of(node):
    return Program.from_text(node.kwargs["text"])


def sums_left(run):
    return calls(run.graphs[-1:], torch.ops.aten.sum.dim_IntList)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))
