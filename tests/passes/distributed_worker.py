"""One of two gloo ranks: takes a training step under each kind of parallelism, and saves gradients and reports."""

import datetime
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
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import fused_norm

RANKS, WIDTH, HIDDEN = 2, 128, 512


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


class Stack(nn.Sequential):
    """Under DDP, Dynamo would skip `Sequential`'s own `forward` and compile block by block."""

    def forward(self, h):
        for block in self:
            h = block(h)
        return h


def problem(case):
    """The whole model, input and output gradient: the same in every process."""
    torch.manual_seed(0)
    count = 2 if case in ("ddp", "fsdp2") else 1
    blocks = [InnerNormBlock() if case == "sharded_width" else Block() for _ in range(count)]
    return Stack(*blocks), rand(4, 48, WIDTH), rand(4, 48, WIDTH)


def gradients(model, x, direction, forward=None):
    """The input's gradient, and the parameters' in one vector."""
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        (model if forward is None else forward)(x).backward(direction)
    grads = [parameter.grad for parameter in model.parameters()]
    return x.grad, torch.cat([(each.full_tensor() if isinstance(each, DTensor) else each).flatten() for each in grads])


def step_on_a_share(model, x, direction, forward, dim):
    x_grad, grads = gradients(
        model, *(each.chunk(RANKS, dim)[dist.get_rank()].contiguous() for each in (x, direction)), forward
    )
    shares = [torch.empty_like(x_grad) for _ in range(RANKS)]
    dist.all_gather(shares, x_grad)
    return torch.cat(shares, dim), grads


def data_parallel_step(model, x, direction, forward):
    x_grad, mean = step_on_a_share(model, x, direction, forward, dim=0)
    return x_grad, mean * RANKS


def ddp(model, x, direction, mesh, compiled):
    """The weights overflow the first bucket's 1 MiB, so Dynamo splits the graph, inside an MLP."""
    return data_parallel_step(model, x, direction, compiled(nn.parallel.DistributedDataParallel(model)))


def fsdp2(model, x, direction, mesh, compiled):
    for index, block in enumerate(model):
        model[index] = fully_shard(compiled(block), mesh=mesh)
    return data_parallel_step(model, x, direction, fully_shard(model, mesh=mesh))


def mlp_plan(layout):
    return {
        "*.mlp?.gate": ColwiseParallel(input_layouts=layout),
        "*.mlp?.up": ColwiseParallel(input_layouts=layout),
        "*.mlp?.down": RowwiseParallel(output_layouts=layout),
    }


def tensor_parallel(model, x, direction, mesh, compiled):
    parallelize_module(model, mesh, mlp_plan(Replicate()))
    return gradients(model, x, direction, compiled(model))


def sequence_parallel(model, x, direction, mesh, compiled):
    parallelize_module(model, mesh, {"*.norm?": SequenceParallel()} | mlp_plan(Shard(1)))
    return step_on_a_share(model, x, direction, compiled(model), dim=1)


def sharded_width(model, x, direction, mesh, compiled):
    (block,) = model
    parallelize_module(block, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})
    block.inner_norm.weight = nn.Parameter(distribute_tensor(block.inner_norm.weight, mesh, [Shard(0)]))
    return gradients(model, x, direction, compiled(model))


CASES = {case.__name__: case for case in (ddp, fsdp2, tensor_parallel, sequence_parallel, sharded_width)}


def run(case, mesh):
    torch._dynamo.reset()
    backend = fused_norm.fused_norm_backend if case == "ddp" else interpreting_backend([])
    eager = CASES[case](*problem(case), mesh, lambda module: module)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        ours = CASES[case](*problem(case), mesh, lambda module: torch.compile(module, backend=backend))
    return dict(ours=ours, eager=eager, report=report.to_json())


@speedups.with_a_deep_stack
def main(rank, folder):
    speedups.trace_sooner()
    torch.set_num_threads(1)
    rendezvous, timeout = Path(folder, "rendezvous").as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS, timeout=timeout)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.save({case: run(case, mesh) for case in CASES}, Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()
