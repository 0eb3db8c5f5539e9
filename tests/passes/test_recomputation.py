"""Whatever a backward recomputes has the forward's bits, and comes from the same fused kernels."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_contract, decoder, in_float64, rand, rms, tokens, trace, weight
from quantizers import QUANTIZERS
from test_rope_rules import half_split
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from training_cases import checked

import fused_norm
from fused_norm.patterns.nodes import is_ours, op_name

WIDTH, ROWS = 128, 80


def saving(*ops):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op in ops else CheckpointPolicy.PREFER_RECOMPUTE

    return partial(checkpoint, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, policy))


def plainly(fn, *args):
    return fn(*args)


WAYS = {
    "whole": partial(checkpoint, use_reentrant=False),
    "selective": saving(torch.ops.aten.mm.default),
    "none": plainly,
}


@torch.library.custom_op("test::witness", mutates_args=())
def witness(x: torch.Tensor, probe: torch.Tensor) -> torch.Tensor:
    """Returns x as the forward has it. The gradient of `probe` is x as the backward has it."""
    return x.float().clone()


@torch.library.custom_op("test::copy_for", mutates_args=())
def copy_for(x: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return x.float().clone()


witness.register_fake(lambda x, _: x.float().clone())
copy_for.register_fake(lambda x, _: x.float().clone())
witness.register_autograd(
    lambda context, gradient: (None, copy_for(*context.saved_tensors, gradient)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


def gated(y, w):
    return F.silu(y @ w[0]) * (y @ w[1])


# Each returns the next residual stream, and the tensors to watch.
def llama(h, gamma, w):
    y = rms(h, gamma)
    h = h + y @ w[2]
    hidden = gated(z := rms(h, gamma), w)
    return h + hidden @ w[2], (y, z, hidden)


def gemma(h, gamma, w):
    y = rms(h, gamma)
    return h + rms(y @ w[0], gamma), (y,)


def olmo(h, gamma, w):
    return (h := h + rms(h @ w[0], gamma)), (h,)


def bert(h, gamma, w):
    return (y := F.layer_norm(h + h @ w[0], (WIDTH,), gamma, gamma)), (y,)


def gpt(h, gamma, w):
    y = F.layer_norm(h, (WIDTH,), gamma, gamma)
    return h + (hidden := F.gelu(y @ w[0])) @ w[1], (y, hidden)


def quantized(h, gamma, w):
    codes, scale = QUANTIZERS["per token"](y := rms(h, gamma))
    return h + y @ w[0], (codes.detach(), scale.detach())


def rotated(h, gamma, w):
    table = gamma.detach()[:64].repeat(len(h), 1, 1)
    q = half_split(rms((h @ w[0]).view(len(h), -1, 64), gamma[:64]), table, table)
    return h + q.flatten(1) @ w[1], (q,)


LAYERS = {layer.__name__: layer for layer in (llama, gemma, olmo, bert, gpt, quantized, rotated)}


def stack(layer, way):
    def watched(h, gamma, w, probes):
        h, tensors = layer(h, gamma, w)
        return h, *map(witness, tensors, probes)

    def fn(h, layers):
        seen = []
        for arguments in layers:
            h, *tensors = way(watched, h, *arguments)
            seen += tensors
        return h, seen

    return fn


def inputs_for(layer, device="cpu", count=3, rows=ROWS):
    def parameters():
        return 1 + rand(WIDTH, device=device) / 4, [weight(WIDTH, WIDTH, device=device) for _ in range(3)]

    h = rand(rows, WIDTH, device=device)
    watched = layer(h, *parameters())[1]
    inputs = (
        h,
        [(*parameters(), [torch.zeros_like(each, dtype=torch.float32) for each in watched]) for _ in range(count)],
    )
    for each in tree_leaves(inputs):
        each.requires_grad_()
    return inputs


def differing(run, inputs):
    """How many elements the backward saw with other bits."""
    with torch.enable_grad():
        h, seen = run(*inputs)
        torch.autograd.backward([h, *seen], [torch.ones_like(each) for each in (h, *seen)])
    probes = [probe for *_, probes in inputs[1] for probe in probes]
    return sum(int((first != probe.grad).sum()) for first, probe in zip(seen, probes, strict=True))


def traced(layer, way, **settings):
    runs = []

    def run(*inputs):
        runs.append(trace(stack(layer, way), *inputs, **settings))
        return runs[0].output

    assert differing(run, inputs_for(layer)) == 0
    return runs[0]


def launches(graph):
    return Counter(op_name(node) for node in graph.nodes if is_ours(node))


def saved_bytes(run):
    inputs = run.graphs[-1].find_nodes(op="placeholder")
    tensors = (node.meta["val"] for node in inputs if not node.name.startswith(("tangent", "primal")))
    return sum(each.numel() * each.itemsize for each in tensors if len(each) == ROWS and each.shape[-1] > 1)


@pytest.mark.parametrize("way", ["whole", "selective"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_checkpoint_recomputes_the_forwards_bits_and_saves_no_more(name, way):
    run = traced(LAYERS[name], WAYS[way], force=True)
    assert run.count() == len(run.sites) >= 3
    assert saved_bytes(run) <= saved_bytes(traced(LAYERS[name], WAYS[way], emulate=None))
    assert not [node for node in run.graphs[0].nodes if op_name(node) in ("rsqrt", "clone")]


@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
@pytest.mark.parametrize("checkpointed", [(True, True), (True, False)], ids=["every layer", "every other"])
def test_the_sum_at_a_checkpoints_end_is_recomputed_as_in_stock(checkpointed, stream):
    @torch.autocast("cpu", torch.bfloat16)
    def fn(h, gamma, w):
        for is_checkpointed in checkpointed:
            h = WAYS["whole" if is_checkpointed else "none"](lambda h: h + rms(h, gamma) @ w, h)
        return rms(h, gamma) @ w

    def step(**settings):
        inputs = (each.to(stream) for each in (rand(ROWS, WIDTH), 1 + rand(WIDTH) / 4, weight(WIDTH, WIDTH)))
        return checked(fn, *inputs, **settings)[0]

    run = step(force=True)
    assert run.count() == len(run.sites) == 3
    assert saved_bytes(run) <= saved_bytes(step(emulate=None))


def test_checkpointing_costs_the_forward_no_launch_and_no_store():
    plain, checkpointed = (traced(llama, WAYS[way], force=True) for way in ("none", "whole"))
    assert [site.absorbed for site in checkpointed.sites] == [site.absorbed for site in plain.sites]
    forward, backward = checkpointed.graphs
    assert launches(forward) == launches(plain.graphs[0]) == {"_rows": 1, "_gemm": 8}
    activations = [node for node in forward.nodes if op_name(node) == "_gemm" and "silu" in node.kwargs.get("text", "")]
    assert activations and all(len(node.meta["val"]) == 1 for node in activations)
    recomputed = {"_rows": 3, "_gemm": 6}
    assert launches(backward) == launches(plain.graphs[1]) + Counter(recomputed)


def test_a_selective_checkpoint_runs_no_saved_gemm_again():
    plain, selective = (traced(llama, WAYS[way], force=True) for way in ("none", "selective"))
    assert launches(selective.graphs[1]) - launches(plain.graphs[1]) == {"_rows": 9}
    assert [site.absorbed for site in selective.sites] == [site.absorbed for site in plain.sites]
    assert launches(selective.graphs[0]) == launches(plain.graphs[0])


@pytest.mark.parametrize("budget", [1.0, 0.5, 0.0])
def test_the_partitioners_own_recomputation(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        run = traced(llama, plainly, force=True)
    assert (run.count("add"), run.count("gemm")) == (5, 5 if budget == 1 else 0)
    assert budget == 1 or "memory budget" in run.sites[-1].reason
    assert budget or launches(run.graphs[1])["_rows"] == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way", "dynamic", "force"),
    [("llama", "whole", False, True), ("llama", "selective", True, True), ("gpt", "whole", True, False)]
    + [(name, "whole", False, name != "llama") for name in LAYERS if DEVICE == "cuda"],
)
def test_through_all_of_inductor(name, way, dynamic, force):
    compiled = torch.compile(stack(LAYERS[name], WAYS[way]), backend="fused_norm")
    with fused_norm.config.patch(emulate="sm_90", force=force), fused_norm.record() as report:
        for rows in (4096 if DEVICE == "cuda" else ROWS, 24, 200)[: 3 if dynamic else 1]:
            assert differing(compiled, inputs_for(LAYERS[name], DEVICE, count=2, rows=rows)) == 0
    assert all(site.fused for site in report.sites)


def test_a_reentrant_checkpoint_around_a_compiled_layer_gets_the_same_bits_twice():
    h, ((gamma, w, _),) = inputs_for(llama, count=1)
    first = trace(lambda *args: llama(*args)[0], h, gamma, w, force=True).output
    with torch.enable_grad():
        assert torch.equal(first, trace(lambda *args: llama(*args)[0], h, gamma, w, force=True).output)


def test_so_does_a_later_graph_in_it_whose_inputs_have_no_gradient_at_first():
    h, ((gamma, w, _),), seen = *inputs_for(llama, count=1), []
    gamma, *w = map(torch.nn.Parameter, (gamma, *w))

    def layer(h):
        seen.append(trace(lambda h: llama(h, gamma, w)[0], 2 * h, force=True).output)
        return seen[-1]

    with torch.enable_grad():
        checkpoint(layer, h, use_reentrant=True).sum().backward()
    assert torch.equal(*seen)


def test_a_branch_whose_backward_is_traced_apart_is_left_to_inductor():
    def fn(x, gamma):
        return torch.cond(x.sum() > 0, rms, lambda x, gamma: x * gamma, (x, gamma))

    with torch.enable_grad():
        site = trace(fn, rand(8, 64).requires_grad_(), rand(64), force=True).site
    assert not site.fused and "torch.cond" in site.reason


def test_a_nested_compile_region_fuses_in_both_directions():
    region = torch.compiler.nested_compile_region(lambda x, gamma: rms(x + x.flip(0), gamma))
    with torch.enable_grad():
        run = trace(lambda x, w: region(region(x, w), w), rand(8, 64).requires_grad_(), rand(64), force=True)
    assert run.sites and all(site.fused and site.absorbed == {"add", "backward"} for site in run.sites)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_checkpointed_transformers_model_keeps_its_fusions_and_its_gradients(family):
    model, ids, runs = decoder(family).train(), tokens(2, 40), []

    def gradients(model, run):
        with torch.enable_grad():
            return torch.cat([each.flatten() for each in torch.autograd.grad(run().sin().sum(), model.parameters())])

    def compiled():
        runs.append(trace(model, ids, force=True))
        return runs[-1].output.last_hidden_state

    exact = in_float64(model)
    eager, truth = (gradients(each, lambda each=each: each(ids).last_hidden_state) for each in (model, exact))
    plain = gradients(model, compiled)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    checkpointed = gradients(model, compiled)
    assert_contract([plain, checkpointed], [eager] * 2, [truth] * 2)
    # Gemma's product is needed before the next checkpoint starts, and would have to be saved if our GEMM made it.
    ignored = {"gemm"} if family == "gemma3_text" else set()
    first, second = ([(site.fused, site.absorbed - ignored) for site in run.sites] for run in runs)
    assert first[:-1] == second[:-1] and second[-1] == (True, {"backward"})
    assert "a checkpoint ends at its sum" in runs[1].sites[-1].reason
