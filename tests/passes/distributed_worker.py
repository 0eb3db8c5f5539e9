"""One of two gloo ranks: takes a training step under each kind of parallelism, and saves its results and reports."""

import datetime
from collections import Counter
from pathlib import Path

import speedups
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import interpreting_backend, rand, rms, weight
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from training_cases import calls, wide

import fused_norm
from fused_norm.ops import head_launcher
from fused_norm.ops.dropout import dropout_mask
from fused_norm.ops.gemm.call import gemm

RANKS, WIDTH, HIDDEN, VOCABULARY, ADAPTER_RANK, DROPPED = 2, 128, 512, 520, 16, 0.25
BATCH, LENGTH = 4, 140  # a rank has more rows than the shortest chunk of the loss
DATA_PARALLEL = "ddp", "fsdp2"


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + rand(width) / 4)

    def forward(self, h):
        return rms(h, self.weight)


def linear(depth, width):
    layer = nn.Linear(depth, width, bias=False)
    layer.weight = nn.Parameter(weight(width, depth))
    return layer


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)

    def forward(self, y):
        return self.down(F.silu(self.gate(y)) * self.up(y))


class Block(nn.Module):
    """Two residual MLPs, so that a block compiled alone has a norm after a GEMM."""

    def __init__(self):
        super().__init__()
        self.norm1, self.mlp1, self.norm2, self.mlp2 = Norm(WIDTH), MLP(), Norm(WIDTH), MLP()

    def forward(self, h):
        h = h + self.mlp1(self.norm1(h))
        return h + self.mlp2(self.norm2(h))


class InnerNormBlock(nn.Module):
    """A norm over the hidden width, which tensor parallelism shards."""

    def __init__(self):
        super().__init__()
        self.norm, self.up = Norm(WIDTH), linear(WIDTH, HIDDEN)
        self.inner_norm, self.down = Norm(HIDDEN), linear(HIDDEN, WIDTH)

    def forward(self, h):
        return h + self.down(self.inner_norm(self.up(self.norm(h))))


class Adapted(nn.Module):
    """LoRA on a frozen layer."""

    def __init__(self, depth, width):
        super().__init__()
        self.base = linear(depth, width).requires_grad_(False)
        self.down, self.up = linear(depth, ADAPTER_RANK), linear(ADAPTER_RANK, width)

    def forward(self, y, dropped):
        return self.base(y) + self.up(self.down(dropped)) * 0.7


class AdaptedBlock(nn.Module):
    """Eager draws other masks than ours, so it is given the one that we drew."""

    def __init__(self, mask):
        super().__init__()
        self.norm, self.up, self.down = Norm(WIDTH), Adapted(WIDTH, HIDDEN), Adapted(HIDDEN, WIDTH)
        self.given_mask, self.drawn_mask = mask, None

    def dropout(self, y):
        if self.given_mask is not None:
            return y * self.given_mask / (1 - DROPPED)
        dropped, self.drawn_mask = torch.native_dropout(y, DROPPED, train=True)
        return dropped

    def forward(self, h):
        y = self.norm(h)
        hidden = F.silu(self.up(y, self.dropout(y)))
        return h + self.down(hidden, hidden)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.logits = Norm(WIDTH), linear(WIDTH, VOCABULARY)

    def forward(self, h, labels):
        return F.cross_entropy(wide(self.logits(self.norm(h))).flatten(0, 1), labels.flatten())


class Stack(nn.Sequential):
    def forward(self, h, labels):
        *blocks, head = self
        for block in blocks:
            h = block(h)
        return head(h, labels)


def problem(case, mask=None):
    """The whole model, input and labels: the same in every process."""
    torch.manual_seed(0)
    if case in DATA_PARALLEL:
        blocks = Block(), Block(), AdaptedBlock(mask)
    else:
        blocks = [InnerNormBlock() if case == "sharded_width" else Block()]
    # Every sequence ignores as many, so that the mean of the ranks' losses is the batch's.
    labels = torch.randint(VOCABULARY, (BATCH, LENGTH)).index_fill(1, torch.arange(0, LENGTH, 3), -100)
    return Stack(*blocks, Head()), rand(BATCH, LENGTH, WIDTH), labels


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def share(tensor, dim):
    return tensor.chunk(RANKS, dim)[dist.get_rank()].contiguous()


def gathered(tensor, dim):
    shares = [torch.empty_like(tensor) for _ in range(RANKS)]
    dist.all_gather(shares, tensor)
    return torch.cat(shares, dim)


def step(model, x, labels, forward=None):
    """The loss, the input's gradient, and each trained parameter's."""
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        loss = (model if forward is None else forward)(x, labels)
        loss.backward()
    return whole(loss.detach()), x.grad, *(whole(each.grad) for each in model.parameters() if each.requires_grad)


def data_parallel_step(model, x, labels, forward):
    torch.manual_seed(1 + dist.get_rank())
    loss, x_grad, *grads = step(model, share(x, 0), share(labels, 0), forward)
    return gathered(loss[None], 0).mean(), gathered(x_grad, 0) / RANKS, *grads


def ddp(model, x, labels, mesh, compiled):
    """The weights overflow the first bucket's 1 MiB, so Dynamo splits the graph, inside an MLP."""
    return data_parallel_step(model, x, labels, compiled(nn.parallel.DistributedDataParallel(model)))


def fsdp2(model, x, labels, mesh, compiled):
    for index, block in enumerate(model):
        model[index] = fully_shard(compiled(block), mesh=mesh)
    return data_parallel_step(model, x, labels, fully_shard(model, mesh=mesh))


def mlp_plan(layout):
    return {
        "*.mlp?.gate": ColwiseParallel(input_layouts=layout),
        "*.mlp?.up": ColwiseParallel(input_layouts=layout),
        "*.mlp?.down": RowwiseParallel(output_layouts=layout),
    }


def tensor_parallel(model, x, labels, mesh, compiled):
    """The head is sharded by vocabulary, and its logits are gathered."""
    parallelize_module(model, mesh, mlp_plan(Replicate()) | {"*.logits": ColwiseParallel(output_layouts=Replicate())})
    return step(model, x, labels, compiled(model))


def sequence_parallel(model, x, labels, mesh, compiled):
    """The head is sharded by vocabulary, and the loss is taken on the shards."""
    head = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    parallelize_module(model, mesh, {"*.norm*": SequenceParallel(), "*.logits": head} | mlp_plan(Shard(1)))
    with loss_parallel():
        loss, x_grad, *grads = step(model, share(x, 1), labels, compiled(model))
    return loss, gathered(x_grad, 1), *grads


def sharded_width(model, x, labels, mesh, compiled):
    block, _ = model
    parallelize_module(block, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})
    block.inner_norm.weight = nn.Parameter(distribute_tensor(block.inner_norm.weight, mesh, [Shard(0)]))
    return step(model, x, labels, compiled(model))


CASES = {case.__name__: case for case in (ddp, fsdp2, tensor_parallel, sequence_parallel, sharded_width)}


def run(case, mesh):
    torch._dynamo.reset()
    backend = fused_norm.fused_norm_backend if case == "ddp" else interpreting_backend([])
    model, *batch = problem(case)
    counts = Counter()

    def count(graph):
        counts["adapted_gemms"] += sum(bool(node.kwargs.get("adapters")) for node in calls([graph], gemm))
        counts["mask_kernels"] += len(calls([graph], dropout_mask))

    with (
        fused_norm.config.patch(emulate="sm_90", force=True),
        torch._inductor.config.patch(post_grad_custom_post_pass=count),
        fused_norm.record() as report,
    ):
        ours = CASES[case](model, *batch, mesh, lambda module: torch.compile(module, backend=backend))
    mask = model[2].drawn_mask if case in DATA_PARALLEL else None
    eager = CASES[case](*problem(case, mask), mesh, lambda module: module)
    return dict(ours=ours, eager=eager, mask=mask, report=report.to_json(), **counts)


@speedups.with_a_deep_stack
def main(rank, folder):
    speedups.trace_sooner()
    torch.set_num_threads(1)
    head_launcher._FEWEST_ROWS = head_launcher._FEWEST_ROWS_IN_FP32 = 64
    rendezvous, timeout = Path(folder, "rendezvous").as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS, timeout=timeout)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.save({case: run(case, mesh) for case in CASES}, Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()
