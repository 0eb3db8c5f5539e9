"""Recognising a norm's backward in the joint graph, and what is saved for it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    add_rms,
    assert_contract,
    decoder,
    error,
    in_float64,
    interpreting_backend,
    rand,
    rms,
    some,
    tokens,
    trace,
    weight,
)
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from training_cases import checked, gradients, program_of, sums_left, wide

import fused_norm
from fused_norm.ops.gemm.call import gemm
from fused_norm.ops.norm_backward import norm_backward
from fused_norm.program.ir import Program


def gemma(h, w, _):
    return (wide(h) * torch.rsqrt(wide(h).pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + wide(w))).to(h.dtype)


def t5(h, w, _):
    return w * (h * torch.rsqrt(wide(h).pow(2).mean(-1, keepdim=True) + 1e-6)).to(w.dtype)


def by_hand(h, w, b):
    centered = (f := wide(h)) - f.mean(-1, keepdim=True)
    return (centered * (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w + b).to(h.dtype)


def summed_squares(h, w, _):
    f = wide(h)
    return (f * ((f * f).sum(-1, keepdim=True) / f.shape[-1] + 1e-6).rsqrt()).to(h.dtype) * w


NORMS = {
    "llama": lambda h, w, _: rms(h, w),
    "gemma": gemma,
    "t5": t5,
    "summed squares": summed_squares,
    "F.rms_norm": lambda h, w, _: F.rms_norm(h, w.shape, w, 1e-6),
    "no weight": lambda h, w, _: F.rms_norm(h, w.shape, None, 1e-6),
    "F.layer_norm": lambda h, w, b: F.layer_norm(h, w.shape, w, b),
    "layer norm by hand": by_hand,
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.every_case
def test_each_spellings_backward_is_one_op(name, dynamic):
    def fn(x, residual, w, b):
        return NORMS[name](h := x + residual, w, b), h

    unused = (2, 3) if name == "no weight" else () if "layer" in name else (3,)
    run, (node,) = checked(fn, rand(3, 40, 64), rand(3, 40, 64), rand(64), rand(64), frozen=unused, dynamic=dynamic)
    assert run.site.absorbed == {"add", "backward"} and not sums_left(run)
    assert sum(each.is_streamed for each in program_of(node).operands) == 3


def test_two_normalised_dimensions():
    run, (_,) = checked(lambda x, w, b: F.layer_norm(x, (4, 16), w, b), rand(50, 4, 16), rand(4, 16), rand(4, 16))
    assert not sums_left(run)


def test_only_the_input_and_rstd_are_saved_and_only_what_is_asked_for_is_computed():
    run, (node,) = checked(add_rms, rand(100, 64), rand(100, 64), rand(64), frozen=[2])
    saved = [each.meta["val"] for each in run.graphs[-1].find_nodes(op="placeholder") if "tangent" not in each.name]
    assert sorted((each.numel(), each.itemsize) for each in saved) == [(64, 2), (100, 4), (6400, 2)]
    assert [tuple(each.shape) for each in node.meta["val"]] == [(100, 64)]


def block(h, w, q, k, v, down):
    y = rms(h, w)
    return h + F.linear(F.linear(y, q) * F.linear(y, k).tanh() + F.linear(y, v), down)


def blocks(layer):
    def fn(h, w, *weights):
        return rms(layer(layer(h, w[0], *weights), w[1], *weights), w[2])

    return fn


def block_inputs(**kwargs):
    return rand(2, 64, 128, **kwargs), 1 + rand(3, 128, **kwargs) / 4, *(weight(128, 128, **kwargs) for _ in range(4))


def test_the_gradients_from_q_k_and_v_are_added_in_the_kernel():
    run, nodes = checked(blocks(block), *block_inputs())
    assert [sum(each.is_streamed for each in program_of(node).operands) for node in nodes] == [2, 5, 5] and run.count(
        "backward"
    ) == 3


def test_under_autocast_dx_is_stored_in_both_dtypes():
    def fn(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return blocks(block)(*inputs)

    run, nodes = checked(fn, *block_inputs(dtype=torch.float32))
    assert run.count("backward") == 3
    assert [each.dtype for each in program_of(nodes[1]).whole_stores] == ["float32", "bfloat16"]


def save_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_still_recomputes(selective):
    def contexts():
        return create_selective_checkpoint_contexts(save_products)

    options = {"context_fn": contexts} if selective else {}
    run, nodes = checked(
        blocks(lambda *args: checkpoint(block, *args, use_reentrant=False, **options)), *block_inputs()
    )
    plain, _ = checked(blocks(block), *block_inputs())
    assert len(nodes) == 3
    assert len(run.graphs[-1].find_nodes(op="placeholder")) < len(plain.graphs[-1].find_nodes(op="placeholder"))


def test_two_norms_of_one_tensor():
    run, nodes = checked(lambda x, a, b: (rms(x, a), rms(x, b, 0.5)), rand(100, 64), rand(64), rand(64), force=True)
    assert len(nodes) == 2 and not sums_left(run)


def detached_statistic(x, w):
    return w * (wide(x) * (wide(x).square().mean(-1, keepdim=True) + 1e-6).rsqrt().detach()).to(x.dtype)


def statistic_in_the_loss(x, w):
    rstd = (wide(x).square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return w * (wide(x) * rstd).to(x.dtype), rstd


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def another_gradient(x, w):
    return w * (wide(x) * (Doubled.apply(wide(x)).square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@pytest.mark.parametrize(
    "fn", [detached_statistic, statistic_in_the_loss, another_gradient, lambda x, w: F.normalize(x, dim=-1) * 8 * w]
)
def test_another_gradient_is_left_as_autograd_wrote_it(fn):
    run, nodes = checked(fn, rand(64, 64, dtype=torch.float32), rand(64, dtype=torch.float32), force=True)
    assert not nodes and not run.count("backward")


@pytest.mark.parametrize(
    ("fn", "width", "settings", "reason"),
    [
        (rms, 63, {}, "four bytes"),
        (rms, 200_000, {}, "KiB of shared memory"),
        (rms, 64, {"backward": False}, "config.backward is off"),
    ],
)
def test_guards(fn, width, settings, reason):
    run, nodes = checked(lambda x, r, w: fn(x + r, w), rand(64, width), rand(64, width), rand(width), **settings)
    assert not nodes and run.site.reason.startswith("in its backward") and reason in run.site.reason


def test_a_gradient_that_inductor_computes_on_the_way_is_left_to_it():
    _, nodes = checked(lambda x, w: rms(x, w).sin(), rand(100, 64), rand(64))
    assert not nodes


def test_the_two_backwards_of_a_sandwich_do_not_hold_each_other_back():
    def layer(x, residual, w, first, second):
        y, h = add_rms(rms(x @ first, w), residual, w.detach())
        return y @ second, h

    run, nodes = checked(layer, rand(100, 64), rand(100, 64), rand(64), weight(64, 64), weight(64, 64))
    assert len(nodes) == run.count("backward") == 2


@pytest.mark.parametrize(("frozen", "is_reported"), [((), True), ((0,), False)])
def test_a_gradient_that_is_not_recognised_is_reported_if_there_is_one(frozen, is_reported):
    run, nodes = checked(lambda x, w: rms(x, w) * 0.5, rand(64, 64), rand(64), frozen=frozen, force=True)
    assert not nodes and ("in its backward, the gradient is not recognised" in (run.site.reason or "")) == is_reported


def test_the_layers_of_a_checkpointed_transformers_model_are_compiled():
    model = decoder("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model, backend=interpreting_backend([]))
    with torch.enable_grad(), fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        compiled(tokens(2, 40))
    assert sum("backward" in site.absorbed for site in report.sites) == 5


ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def mlp(activation, gated):
    def fn(h, w, gate, up, down):
        y = rms(h, w)
        hidden = activation(F.linear(y, gate))
        return F.linear(hidden * F.linear(y, up) if gated else hidden, down)

    return fn


def mlp_inputs(*leading):
    return rand(*leading, 128), 1 + rand(128) / 4, weight(192, 128), weight(192, 128), weight(128, 192)


def gemms_of(run):
    return [graph.find_nodes(op="call_function", target=gemm) for graph in run.graphs]


@pytest.mark.parametrize(
    ("name", "gated", "rows"),
    some(itertools.product(ACTIVATIONS, [True, False], [((2, 70), False), ((140,), False), ((2, 70), True)]), every=2),
)
def test_an_activation_joins_a_gemm_in_both_directions(name, gated, rows):
    leading, dynamic = rows
    fn, frozen = mlp(ACTIVATIONS[name], gated), () if gated else (3,)
    run, _ = checked(fn, *mlp_inputs(*leading), frozen=frozen, force=True, dynamic=dynamic)
    (forward,), (backward,) = gemms_of(run)
    program = Program.from_text(forward.kwargs["text"])
    assert name in (step.op for step in program.steps) and len(program.stores) == 2 + gated
    assert {step.op for step in program_of(backward).steps} == {"load", f"{name}_backward", *["mul", name] * gated}


@pytest.mark.parametrize(
    "activation", [lambda x: x * torch.sigmoid(1.702 * x), lambda x: F.silu(Doubled.apply(x)), lambda x: F.silu(x) * x]
)
def test_another_activations_backward_runs_as_autograd_wrote_it(activation):
    run, _ = checked(mlp(activation, gated=True), *mlp_inputs(140), force=True)
    (backward,) = gemms_of(run)[1]
    assert not any(step.op.endswith("_backward") for step in program_of(backward).steps)


def test_large_tiles_leave_a_small_backward_to_cublas():
    run, _ = checked(mlp(F.silu, gated=True), *mlp_inputs(540))
    assert not gemms_of(run)[1]


def test_a_norm_of_narrowed_tensors_saves_the_narrow_ones():
    inputs = rand(100, 64, dtype=torch.float32), rand(64, dtype=torch.float32)
    with torch.enable_grad():
        run = trace(lambda x, w: rms(x.bfloat16(), w.bfloat16()), *(each.requires_grad_() for each in inputs))
        run.output.backward(run.output.detach())
    (node,) = run.graphs[-1].find_nodes(op="call_function", target=norm_backward)
    assert [each.dtype for each in program_of(node).operands if each.has_columns] == ["bfloat16"] * 3


@pytest.mark.parametrize("index", [0, 1])
def test_an_input_that_is_overwritten_after_the_norm(index):
    def fn(*inputs):
        y = rms(*(each.to(torch.bfloat16) for each in inputs))
        with torch.no_grad():
            inputs[index].mul_(3)
        return y

    inputs = rand(100, 64, dtype=torch.float32), rand(64, dtype=torch.float32)
    ours = gradients(lambda *leaves: trace(fn, *leaves).output, [each.clone() for each in inputs])
    for mine, eager in zip(ours, gradients(fn, inputs), strict=True):
        assert error(mine, eager.double()) < 0.01


def test_a_bias_that_is_computed_from_the_input(caplog):
    def fn(x, w, matrix):
        return rms(x, w) + (x @ matrix).mean(0)

    run, nodes = checked(fn, rand(100, 64), rand(64), weight(64, 64))
    assert "a bug" not in caplog.text and len(nodes) == ("backward" in run.site.absorbed)


def test_a_width_that_is_marked_dynamic_stays_symbolic():
    def compiled(*leaves):
        for leaf in leaves:
            torch._dynamo.mark_dynamic(leaf, leaf.ndim - 1)
        run = trace(rms, *leaves)
        assert not run.site.fused and "backward" not in run.site.absorbed
        return run.output

    inputs = rand(100, 64), rand(64)
    assert_contract(gradients(compiled, inputs), gradients(rms, inputs), gradients(rms, in_float64(inputs)))


def test_a_backward_masks_the_elements_that_its_forward_masked():
    def jump_relu(a, w, threshold, r):
        z = F.linear(a, w) + r
        return z * (z > threshold)

    r = rand(256, 512).requires_grad_()
    with torch.enable_grad():
        output = trace(jump_relu, rand(256, 64), weight(512, 64), rand(512).abs(), r, force=True).output
        output.sum().backward()
    assert torch.equal(output != 0, r.grad != 0)
