"""Losses, adapters and the regions of a backward through all of Inductor."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, HAS_GPU, compile_and_run, rand, rms, some, weight
from test_adapters import block, block_inputs
from test_gradient_regions import REGIONS, halves, halves_inputs
from test_loss import IN_CHUNKS, KEPT, assert_loss, inputs
from training_cases import checked, wide

from fused_norm.ops import head_launcher

pytestmark = pytest.mark.slow
LOSSES = {name: IN_CHUNKS[name] for name in ("smoothed", "soft cap", "shifted", "a weight by columns")}
LOSSES |= {name: KEPT[name][0] for name in ("capped logits returned", "no reduction", "checkpointed")}


def compiled(fn, tensors, **options):
    tensors = [each.to(DEVICE) for each in tensors]
    return checked(fn, *tensors, runner=compile_and_run, force=True, **options)[0], tensors


@pytest.mark.parametrize("name", some(LOSSES, every=4))
def test_a_loss(name, monkeypatch):
    monkeypatch.setattr(head_launcher, "_FEWEST_ROWS_IN_FP32", 64)
    run, tensors = compiled(LOSSES[name], inputs(), dynamic=name == "shifted")
    assert_loss(run.output, LOSSES[name], tensors)
    assert run.count("loss") == 1


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
@pytest.mark.parametrize("depth", [0, 4], ids=["summed in fp32", "summed in bf16"])
def test_a_wide_head_in_several_chunks_with_classes_that_are_ruled_out(depth):
    def loss(h, gamma, square, w, bias, labels):
        for _ in range(depth):
            h = h + F.linear(h, square)
        return F.cross_entropy(wide(F.linear(rms(h, gamma), w, bias)), labels)

    rows, width, classes = 4500, 256, 20008
    bias = (rand(classes) - 30).index_fill(0, torch.arange(1024, 2048), -torch.inf)
    floats = rand(rows, width), rand(width), weight(width, width), 3 * weight(classes, width), bias
    run, tensors = compiled(loss, [*floats, torch.randint(2048, classes, (rows,))], frozen=(2,))
    assert_loss(run.output, loss, tensors)
    assert run.count("loss", "backward") == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32] if HAS_GPU else [torch.float32])
def test_adapters(dtype):
    assert compiled(block, block_inputs(16, dtype))[0].count("gemm", "add", "backward") == 1


@pytest.mark.parametrize("name", some(REGIONS, every=4))
def test_a_region_of_the_backward(name):
    fn, make_inputs, _ = REGIONS[name]
    assert compiled(fn, make_inputs(), dynamic=name == "adaLN")[0].count("backward") == 1


def test_the_halves_of_one_product():
    assert compiled(halves, halves_inputs())[0].count("activation") == 1
