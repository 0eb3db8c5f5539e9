"""Training steps through all of Inductor: real kernels on a GPU, emulated ones without."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_contract, in_float64, rand, rms, weight
from torch._inductor.utils import run_and_get_code

import fused_norm


class Block(torch.nn.Module):
    def __init__(self, low_rank=False, dropout=0.0):
        super().__init__()
        self.gamma = torch.nn.Parameter(1 + rand(256) / 4)
        shapes = dict(gate=(384, 256), up=(384, 256), down=(256, 384))
        self.weights = torch.nn.ParameterDict({name: weight(*shape) for name, shape in shapes.items()})
        self.requires_grad_(not low_rank)
        self.adapter = torch.nn.ParameterList([weight(16, 256), weight(384, 16)] if low_rank else [])
        self.dropout = dropout

    def forward(self, h):
        y, weights = rms(h, self.gamma), self.weights
        up = F.linear(y, weights["up"])
        if self.adapter:
            up = up + F.linear(F.linear(y, self.adapter[0]), self.adapter[1])
        return h + F.dropout(F.linear(F.silu(F.linear(y, weights["gate"])) * up, weights["down"]), self.dropout)


def accumulated(model, batches, forward=None):
    model.zero_grad()
    for x, direction in batches:
        torch.compiler.cudagraph_mark_step_begin()
        torch.manual_seed(1)
        with torch.enable_grad():
            (model if forward is None else forward)(x).backward(direction)
        for parameter in model.parameters():  # a CUDA graph's outputs last until its next step
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize(
    ("options", "block"),
    [({"mode": "reduce-overhead"}, {}), ({"dynamic": True}, {}), ({}, {"low_rank": True})],
    ids=["reduce-overhead", "dynamic", "LoRA"],
)
def test_accumulated_gradients(options, block):
    model = torch.nn.Sequential(Block(**block), Block(**block)).to(DEVICE)
    lengths = (150, 40, 150) if "dynamic" in options else (150,) * 3
    batches = [(rand(2, length, 256, device=DEVICE), rand(2, length, 256, device=DEVICE)) for length in lengths]
    compiled = torch.compile(model, backend="fused_norm", **options)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        ours = accumulated(model, batches, compiled)
    assert "backward" in report.sites[-1].absorbed and len(report.sites) == 2
    assert torch.equal(ours, accumulated(model, batches, compiled))
    assert_contract(ours, accumulated(model, batches), accumulated(in_float64(model), in_float64(batches)))


@torch._inductor.config.patch(fallback_random=True)
def test_dropout_between_the_gemm_and_the_add():
    model = torch.nn.Sequential(Block(dropout=0.25), Block(dropout=0.25)).to(DEVICE)
    batches = [(rand(300, 256, device=DEVICE), rand(300, 256, device=DEVICE))]
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        ours = accumulated(model, batches, torch.compile(model, backend="fused_norm"))
    assert "backward" in report.sites[-1].absorbed
    eager = accumulated(model, batches).float()
    assert (ours - eager).norm() < 0.02 * eager.norm()


def test_where_cublas_takes_our_gemms_place_in_a_dynamic_graph(monkeypatch):
    monkeypatch.setattr("fused_norm.planning.costs.MOST_ROWS", 66)  # from there on, even a forced route is cuBLAS's
    model, batches = Block().to(DEVICE), [(rand(70, 256, device=DEVICE), rand(70, 256, device=DEVICE))]
    with fused_norm.config.patch(emulate="sm_90", force=True):
        ours = accumulated(model, batches, torch.compile(model, backend="fused_norm", dynamic=True))
    assert_contract(ours, accumulated(model, batches), accumulated(in_float64(model), in_float64(batches)))


def test_torch_func_and_double_backward_behave_as_under_stock():
    x, gamma = rand(40, 64, dtype=torch.float32, device=DEVICE), rand(64, dtype=torch.float32, device=DEVICE)
    gradient = torch.func.grad(lambda gamma, x: rms(x, gamma).tanh().sum(), argnums=(0, 1))
    with fused_norm.config.patch(emulate="sm_90", force=True), torch.enable_grad():
        torch.testing.assert_close(torch.compile(gradient, backend="fused_norm")(gamma, x), gradient(gamma, x))
        y = torch.compile(rms, backend="fused_norm")(x.requires_grad_(), gamma)
        with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
            torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].sum().backward()


def test_an_activations_gradients_are_freed_and_not_kept_for_the_next_layer():
    first, second = Block().to(DEVICE), Block().to(DEVICE)
    step = torch.compile(lambda h: second(first(h)), backend="fused_norm")
    with fused_norm.config.patch(emulate="sm_90", force=True), torch.enable_grad():
        _, (_, backward) = run_and_get_code(lambda: step(rand(70, 256, device=DEVICE)).sum().backward())
    buffers = re.findall(r"fused_norm_\w{8}\(.*\], \[(buf\d+), (buf\d+)\], 70, ", backward)
    assert len(buffers) == 2
    for name in (name for pair in buffers for name in pair):
        assert f"{name} = empty_strided" in backward and f"del {name}" in backward


class SpelledOutAttention(Block):
    def forward(self, h):
        y, weights = rms(h, self.gamma), (each.view(-1, 256)[:256] for each in self.weights.values())
        q, k, v = (F.linear(y, each).unflatten(-1, (4, 64)).transpose(1, 2) for each in weights)
        out = ((q @ k.mT).div(8.0).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return super().forward(h + out)


def test_attention_that_inductor_replaces_in_the_joint_graph():
    model = SpelledOutAttention().to(DEVICE)
    batches = [(rand(2, 40, 256, device=DEVICE), rand(2, 40, 256, device=DEVICE))]
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        ours, (forward, _) = run_and_get_code(accumulated, model, batches, torch.compile(model, backend="fused_norm"))
    assert "scaled_dot_product" in forward
    assert [site.fused for site in report.sites] == [True, True] and "backward" in report.sites[-1].absorbed
    assert_contract(ours, accumulated(model, batches), accumulated(in_float64(model), in_float64(batches)))
