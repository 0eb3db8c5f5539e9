"""Rewrites of a training step that need no kernel of ours: masks, repeated heads, patches and weights' gradients."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, HAS_GPU, compile_and_run, rand, rms, trace, weight
from torch.fx.experimental.proxy_tensor import make_fx
from training_cases import calls, checked

from fused_norm.passes.preparation.causal_masks import _is_lower_triangle
from fused_norm.passes.weight_gradients import leave_products_in_fp32
from fused_norm.patterns.attention import ATTENTION_BACKWARDS, ATTENTIONS, bias_of, named_arguments

aten = torch.ops.aten
TOKENS = 48


def attention(mask_for, copies=2):
    def fn(h, gamma, wq, wk, wv, given):
        y = rms(h, gamma)
        q, k, v = (F.linear(y, w).unflatten(-1, (-1, 64)).transpose(1, 2) for w in (wq, wk, wv))
        k, v = (each[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for each in (k, v))
        places = torch.arange(h.shape[1], device=h.device)
        return F.scaled_dot_product_attention(q, k, v, mask_for(places[:, None], places, given))

    return fn


def attention_inputs(device="cpu"):
    weights = (weight(n, 128, device=device) for n in (256, 128, 128))
    return (
        rand(2, TOKENS, 128, device=device),
        rand(128, device=device),
        *weights,
        torch.arange(TOKENS, device=device) != 5,
    )


MASKS = {
    "causal": (lambda query, key, _: key <= query, True),
    "negated": (lambda query, key, _: ~(key > query), True),
    "a window": (lambda query, key, _: (key <= query) & (key > query - TOKENS + 1), False),
    "one more": (lambda query, key, _: key <= query + 1, False),
    "backwards": (lambda query, key, _: key >= query, False),
    "padding": (lambda query, key, given: (key <= query) & given, False),
    "a bias": (lambda query, key, _: torch.where(key <= query, 0.0, -2.0), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_constant_causal_mask_becomes_a_flag(name):
    mask_for, is_causal = MASKS[name]
    fn = attention(mask_for)
    run, _ = checked(fn, *attention_inputs()) if name != "a bias" else (trace(fn, *attention_inputs()), None)
    found = calls(run.graphs, *ATTENTIONS, *ATTENTION_BACKWARDS)
    assert {(bool(named_arguments(each).get("is_causal")), bias_of(each) is None) for each in found} == {
        (is_causal,) * 2
    }
    assert {named_arguments(each)["key"].meta["val"].shape[1] for each in found} == {2}
    assert not calls(run.graphs[1:], aten.sum.dim_IntList)


def test_a_mask_may_be_built_on_another_device():
    def moved():
        return torch.ops.prims.device_put(torch.arange(8)[:, None] >= torch.arange(8), torch.device("meta"))

    assert _is_lower_triangle(make_fx(moved, tracing_mode="fake")().graph.output_node().args[0], True, 8)


def test_a_mask_of_a_dynamic_size_stays():
    run, _ = checked(attention(MASKS["causal"][0]), *attention_inputs(), dynamic=True)
    assert all(map(bias_of, calls(run.graphs, *ATTENTIONS, *ATTENTION_BACKWARDS)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "padding"])
def test_attention_through_inductor(name):
    checked(attention(MASKS[name][0]), *attention_inputs(DEVICE), runner=compile_and_run)


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
def test_attentions_dropout_does_not_depend_on_how_it_is_told_of_the_mask():
    q, k, v = (rand(2, heads, 256, 64, device=DEVICE) for heads in (4, 2, 2))
    bias = torch.full((2, 1, 256, 256), -65536.0).triu(1).to(q)
    outputs = []
    for keys, values, mask in (k, v, None), (k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), bias):
        torch.manual_seed(1)
        outputs.append(aten._scaled_dot_product_cudnn_attention(q, keys, values, mask, True, 0.5, mask is None)[0])
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.02)


def patches(image, w, bias, first, gamma):
    return rms(torch.cat([first, F.conv2d(image, w, bias, stride=w.shape[2:]).flatten(2).transpose(1, 2)], 1), gamma)


@pytest.mark.parametrize(("size", "layout"), [(4, torch.contiguous_format), (7, torch.channels_last)])
@pytest.mark.parametrize("frozen", [(0,), ()])
def test_patches_and_their_weights_gradient_are_products(size, layout, frozen):
    image, w = (rand(count, 3, side, side).contiguous(memory_format=layout) for count, side in ((5, 28), (64, size)))
    run, _ = checked(patches, image, w / 8, rand(64), rand(5, 1, 64), rand(64), frozen=frozen)
    assert len(calls(run.graphs, aten.convolution_backward.default)) == (not frozen)


def tied(table, gamma, ids):
    return F.linear(rms(F.embedding(ids, table, padding_idx=3), gamma), table)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("runner", [trace, pytest.param(compile_and_run, marks=pytest.mark.slow)])
def test_an_embeddings_rows_are_added_to_the_heads_gradient(dtype, runner):
    device = "cpu" if runner is trace else DEVICE
    ids = torch.randint(9, (4, 60), device=device)  # many times each, so that adding them one by one would show
    inputs = weight(1024, 64, dtype=dtype, device=device), rand(64, dtype=dtype, device=device), ids
    run, _ = checked(tied, *inputs, runner=runner)
    tables = (
        node for node in calls(run.graphs, aten.add.Tensor, aten.full.default) if node.meta["val"].shape == (1024, 64)
    )
    assert not list(tables)


def test_a_weights_gradient_leaves_its_product_in_fp32():
    def backward(dy, x, w):
        widen = torch.ops.prims.convert_element_type.default
        return widen(aten.mm(dy.permute(1, 0), x).permute(1, 0), torch.float32), widen(
            aten.mm(dy, w), torch.float32
        ) * 2

    with torch._subclasses.FakeTensorMode():
        inputs = [torch.empty(32, 32, dtype=torch.bfloat16, device="cuda") for _ in range(3)]
        graph = make_fx(backward)(*inputs).graph
    leave_products_in_fp32(graph)
    assert [len(calls([graph], each)) for each in (aten.mm.dtype, aten.mm.default)] == [1, 1]
    assert graph.output_node().args[0][0].meta["val"].dtype == torch.float32
