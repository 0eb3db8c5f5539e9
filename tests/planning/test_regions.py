"""Whatever pointwise work stands around a norm rides along in its kernel, in any combination."""

import itertools
from random import Random

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    assert_contract,
    checked,
    compile_and_run,
    decoder,
    in_float64,
    rand,
    rms,
    some,
    tokens,
    trace,
)
from quantizers import QUANTIZERS

import fused_norm
from fused_norm.ops.rows import rows
from fused_norm.program.builder import Builder
from fused_norm.program.ir import Operand
from fused_norm.program.pointwise import POINTWISE

N = 64


def kernels(run):
    return [node.target for node in run.graphs[0].nodes if not getattr(node.target, "is_view", True)]


def inputs(batch=3, length=5, **options):
    """x, the residual, a weight, and a gate for each sample that is a slice of a wider tensor."""
    x, residual = (rand(batch, length, N, **options) for _ in range(2))
    return x, residual, rand(N, **options), rand(batch, 3 * N, **options)[:, None, N : 2 * N]


BEFORE = {
    "layer scale": lambda x, r, w, gate: r + x * w,
    "three terms": lambda x, r, w, gate: r + x + r,
    "gate of each sample": lambda x, r, w, gate: r + gate * x,
    "table of positions": lambda x, r, w, gate: x + r[:1],
    "gate of each row": lambda x, r, w, gate: r + x * r[..., :1].sigmoid(),
    "one number": lambda x, r, w, gate: r * w[0] + x,
    "flattened": lambda x, r, w, gate: (x.flatten(0, 1) + r.flatten(0, 1) * w).view_as(x),
    "some of each sample's rows": lambda x, r, w, gate: x[:, 1:] + r[:, :-1],
    "squared ReLU": lambda x, r, w, gate: r + x.relu().square(),
    "a norm by way of F.normalize": lambda x, r, w, gate: r + 0.5 * (F.normalize(x, dim=-1) * N**0.5 * w),
    "another norm": lambda x, r, w, gate: r + F.layer_norm(x, (N,), w, w) * gate,
}
AFTER = {
    "rms": lambda h, w, gate: rms(h, w),
    "modulated": lambda h, w, gate: F.layer_norm(h, (N,)) * (1 + gate) + gate,
    "activated": lambda h, w, gate: F.gelu(F.layer_norm(h, (N,), w, w)),
    "two dtypes": lambda h, w, gate: ((y := rms(h, w)), y.to(torch.promote_types(y.dtype, torch.float32))),
    "a norm of the norm": lambda h, w, gate: ((y := F.layer_norm(h, (N,), w, w)), F.layer_norm(y, (N,), w, w)),
    "two norms": lambda h, w, gate: (rms(h, w), F.layer_norm(h, (N,), w)),
}


def block(before, after):
    def fn(x, r, w, gate):
        h = BEFORE[before](x, r, w, gate)
        return AFTER[after](h, w, gate), h

    return fn


# Every other pair, as on a chessboard.
PAIRS = [(a, b) for i, a in enumerate(BEFORE) for b in some([*AFTER][i % 2 :] + [*AFTER][: i % 2], every=2)]


@pytest.mark.parametrize(("before", "after"), PAIRS)
def test_any_combination_is_one_pass(before, after):
    run = checked(block(before, after), *inputs())
    assert all(site.fused and "add" in site.absorbed for site in run.sites) and kernels(run) == [rows]


@pytest.mark.parametrize(("before", "after"), list(zip(BEFORE, itertools.cycle(AFTER))))
def test_with_dynamic_shapes(before, after):
    assert kernels(checked(block(before, after), *inputs(), dynamic=True)) == [rows]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), some(zip(BEFORE, itertools.cycle(reversed(AFTER)))))
def test_compiled_with_changing_shapes_and_gradients(before, after):
    def with_gradients(fn, args):
        leaves = [each.detach().requires_grad_() for each in args]
        with torch.enable_grad():
            outputs = torch.utils._pytree.tree_leaves(fn(*leaves))
            seeds = [torch.linspace(-1, 1, N, device=DEVICE).bfloat16().to(each).expand_as(each) for each in outputs]
            gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
        return outputs, torch.cat([each.flatten() for each in gradients])

    fn = block(before, after)
    compiled = torch.compile(fn, backend="fused_norm", dynamic=True)
    for shape in (3, 50), (4, 33):
        args = inputs(*shape, device=DEVICE)
        with fused_norm.config.patch(emulate="sm_90", force=True):
            ours = with_gradients(compiled, args)
        assert_contract(ours, with_gradients(fn, args), with_gradients(fn, in_float64(args)))


FORWARD_OPS = [name for name in POINTWISE if not name.endswith(("_backward", "where", "eq"))]  # tested apart
SPELLINGS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "fma": lambda x, y: x * y - 0.3 * y,
    "gt": lambda x, y: torch.where(x > y, x, y),
    "lt": lambda x, y: (x < y) * (x - y),
}
OTHER_SPELLINGS = [
    lambda x, y: x.clamp(-0.5, 0.7),
    lambda x, y: x.clamp(min=y),
    lambda x, y: 2 - x / 3,
    lambda x, y: torch.sub(x, y, alpha=0.3),
    lambda x, y: x**3 + y**-0.5,
    lambda x, y: y**0.5 + y**-1,
]


def spelled(name):
    function = SPELLINGS.get(name) or getattr(torch, name)
    return (lambda x, y: function(x, y)) if POINTWISE[name].arity > 1 else (lambda x, y: function(y - 0.9 * x.tanh()))


@pytest.mark.parametrize("step", [*map(spelled, FORWARD_OPS), *OTHER_SPELLINGS], ids=[*FORWARD_OPS, *"abcdef"])
def test_every_op_of_the_table_means_what_pytorch_does(step):
    x, r, w, _ = inputs(dtype=torch.float32)
    assert kernels(checked(lambda x, y, w: rms(step(x, y) + x, w), x, r.abs() + 1, w)) == [rows]


ACTIVATIONS = F.leaky_relu, F.elu, F.mish, F.softplus, F.hardswish


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_that_compare_join_their_norm(activation):
    def fn(x, r, w, _):
        return activation(rms(x + r, w * 10))

    run = checked(fn, *inputs(device=DEVICE), runner=compile_and_run if DEVICE == "cuda" else trace)
    assert run.site.fused and run.site.reason is None


def test_a_comparison_with_a_number_that_eager_would_round_stays_with_inductor():
    x, r, w, _ = inputs()
    assert not checked(lambda x, r, w: rms(torch.where(x > 0.1, x, r), w), x.fill_(0.1), r, w).site.fused


def test_a_comparison_that_is_also_returned_keeps_its_type():
    def fn(x, r, w, _):
        return rms(torch.where(is_larger := x > r, x, r) + r, w), is_larger

    args = inputs(dtype=torch.float32)
    torch.testing.assert_close(trace(fn, *args, force=True).output, fn(*args))


@pytest.mark.parametrize("norm", [rms, lambda h, w: F.layer_norm(h, w.shape, w)], ids=["rms", "layer"])
def test_a_post_norm_may_feed_two_adds_in_a_row(norm):
    def fn(x, w, first, second):
        y = norm(x, w)
        middle = norm(y + y @ first, w)
        return norm(y + middle @ second, w)

    run = checked(fn, rand(70, N), rand(N), rand(N, N) / 8, rand(N, N) / 8, force=True)
    assert run.count() == 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_regions_keep_their_meaning(seed):
    random = Random(seed)
    steps = [(spelled(random.choice(FORWARD_OPS)), random.randrange(6), random.random()) for _ in range(6)]

    def fn(x, r, w, gate):
        values, kept = [x, r, w, gate, r[:1], r[..., :1]], []
        for step, other, chance in steps:
            x = x + step(x, values[other].abs() + 1).tanh()
            x = rms(x, w) if chance > 0.6 else x
            kept += [x] * (chance < 0.2)
            values.append(x)
        return F.layer_norm(x, (N,)), kept

    args = inputs(dtype=torch.float32, device=DEVICE)
    runner = compile_and_run if DEVICE == "cuda" else trace
    torch.testing.assert_close(runner(fn, *args, force=seed % 2 == 0).output, fn(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_embeddings_join_the_first_norm(dynamic):
    def fn(ids, positions, words, places, w):
        h = F.embedding(ids, words) * 3.0 + F.embedding(positions, places)
        return rms(h, w), h

    run = checked(fn, tokens(3, 5), tokens(1, 5).int(), rand(100, N), rand(120, 2 * N)[:, N:], rand(N), dynamic=dynamic)
    assert kernels(run) == [rows]


@pytest.mark.parametrize("before", ["gate of each sample", "squared ReLU", "another norm"])
@pytest.mark.parametrize("name", ["per token", "torchao per tensor"])
def test_a_quantizer_follows_any_region(before, name):
    def fn(x, r, w, gate):
        y = AFTER["modulated"](BEFORE[before](x, r, w, gate), w, gate)
        return y, QUANTIZERS[name](y, None)

    run = trace(fn, *inputs())
    y, quantized = run.output
    assert run.count("quant") == 1 and kernels(run) == [rows]
    assert all(
        torch.equal(ours.float(), own.float()) for ours, own in zip(quantized, QUANTIZERS[name](y, None), strict=True)
    )


def test_the_gemms_after_a_modulated_norm_take_their_activation():
    def fn(x, r, w, gate, up):
        return F.gelu(AFTER["modulated"](x + r, w, gate) @ up)

    assert checked(fn, *inputs(), rand(N, N), force=True).site.absorbed == {"add", "next_gemm", "activation"}


def test_work_that_would_outlast_the_memory_traffic_stays_with_inductor():
    def fn(x, w):
        return rms(x.erf().tanh().sigmoid(), w)

    (site,) = fused_norm.explain(fn, *(torch.empty(*shape, 1024).bfloat16() for shape in ([4096], []))).sites
    assert not site.fused and "take longer than its memory traffic" in site.reason


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "cohere", "gpt_neox", "phi", "gemma3_text"])
def test_every_norm_of_a_decoder_fuses_by_default(family):
    run = checked(decoder(family, num_hidden_layers=1 + (family == "gpt_neox")), tokens(2, 9))
    assert run.count() == len(run.sites)


def test_rows_that_turn_out_to_be_evenly_spaced_keep_their_programs_form():
    """A guard that comes after the rewrite can show that two symbolic strides are one."""
    builder = Builder()
    builder.store(builder.load(Operand("bfloat16", "split")), torch.bfloat16)
    x = rand(3, 5, N)
    assert torch.equal(rows([x], builder.finish().to_text(), [], [], [])[0], x)


@pytest.mark.parametrize("on_the_vector", [False, True])
def test_steps_that_each_read_the_last_twice_are_planned_quickly(on_the_vector):
    def repeated(x):
        for _ in range(28):
            x = x + x.tanh()
        return x

    def fn(x, w):
        return F.layer_norm(x + repeated(w) if on_the_vector else repeated(x), (N,))

    assert kernels(checked(fn, rand(3, N), rand(N))) == [rows]


@pytest.mark.parametrize("sizes", [(-1, 2, N), (-1, 2 * N)])
def test_a_reshape_that_divides_a_dynamic_size_is_no_broadcast(sizes):
    def fn(x, r):
        h = x + r
        return F.layer_norm(h.view(sizes), sizes[-1:]), h

    assert checked(fn, rand(6, N), rand(6, N), dynamic=True).count("add") == 1


def test_a_table_of_positions_for_what_turns_out_to_be_one_sample():
    builder = Builder()
    loads = (builder.load(Operand("float32", kind)) for kind in ("each", "periodic"))
    builder.store(builder.step("add", *loads), torch.float32)
    x, table = torch.randn(1, 5, N), torch.randn(5, N)
    assert torch.equal(rows([x, table], builder.finish().to_text(), [], [], [])[0], x + table)


def test_a_dynamic_width_that_only_the_weight_spells_out():
    run = checked(lambda x, w: rms(x.view(-1, N), w), rand(1, 6, N // 2), rand(N), dynamic=True)
    assert run.site.fused


def test_a_sum_over_a_width_that_is_computed_from_a_dynamic_one():
    def fn(x):
        groups = x.unflatten(-1, (4, -1))
        return groups * (groups.square().sum(-1, keepdim=True) / groups.shape[-1] + 1e-6).rsqrt()

    compiled = torch.compile(fn, backend=fused_norm.fused_norm_backend, dynamic=True)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        for width in (256, 512):
            x = rand(6, width, device=DEVICE, dtype=torch.float32)
            torch.testing.assert_close(compiled(x), fn(x))
    assert report.sites[0].fused


def in_token_order(out, order, weights):
    return (out[order].view(-1, 4, N) * weights.unsqueeze(-1)).sum(1)


def weighted_while_sorted(out, order, weights):
    return (out * weights.view(-1, 1))[order].view(-1, 4, N).sum(dim=-2)


EXPERT_SUMS = {
    "stored": lambda out, order, weights: (out.view(-1, 4, N) * weights.unsqueeze(-1)).sum(1),
    "unweighted": lambda out, order, weights: out.view(3, -1, 4, N).sum(2),
    "looked up": in_token_order,
    "weighted while sorted": weighted_while_sorted,
    "with rows masked": lambda out, order, weights: weighted_while_sorted(
        out.masked_fill(order[:, None] > 9, 0), order, weights
    ),
    "bag of embeddings": lambda out, order, weights: F.embedding(order.view(-1, 4).abs(), out).sum(1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", EXPERT_SUMS)
def test_a_sum_over_experts_joins_the_next_norm(name, dynamic):
    def fn(out, order, weights, r, w):
        h = r + EXPERT_SUMS[name](out.view(-1, N), order.flatten(), weights.view(-1, 4)).view_as(r)
        return rms(h, w), h

    _, r, w, _ = inputs(device=DEVICE)
    order = torch.randperm(60, device=DEVICE) - 30  # half of them count from the end
    args = rand(3, 5, 4, N, device=DEVICE), order.view(3, 5, 4), rand(3, 5, 4, device=DEVICE), r, w
    for each in args[:4]:
        torch._dynamo.mark_static(each, [0, *range(2, each.ndim)])
    run = checked(fn, *args, dynamic=dynamic, runner=compile_and_run if DEVICE == "cuda" else trace)
    assert run.site.fused and run.site.reason is None


@pytest.mark.parametrize("other", [lambda x: x.sum(0), lambda x: (x * x[0, :, :1]).sum(1), lambda x: x.mT.sum(2)])
def test_other_sums_keep_their_meaning(other):
    checked(lambda x, r, w: rms(other(x) + r, w), rand(4, 4, N), rand(4, N), rand(N), force=True)


def test_a_table_of_positions_that_is_indexed_flat():
    def fn(x, table, positions, w):
        return F.layer_norm(x + table[positions.flatten()].view_as(x), (N,), w)

    x, _, w, _ = inputs()
    assert kernels(checked(fn, x, rand(9, N), tokens(3, 5) % 18 - 9, w)) == [rows]


def after_a_convolution(norm, leak=lambda h: ()):
    def fn(channels_first, w, mix):
        h, leaked = F.gelu(channels_first).mT, []
        for layer in range(5):
            h = h + norm(h, w).contiguous() @ mix
            leaked += leak(h) if layer == 1 else ()
        return norm(h, w).contiguous(), leaked

    return fn


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", [rms, lambda h, w: F.layer_norm(h, w.shape, w)], ids=["rms", "layer"])
def test_a_transposed_stream_is_made_contiguous_once(norm, dynamic):
    run = checked(after_a_convolution(norm), rand(3, N, 10), rand(N), rand(N, N) / 8, dynamic=dynamic)
    assert [site.fused for site in run.sites[2:]] == [True] * 4


@pytest.mark.parametrize("leak", [lambda h: [h], lambda h: [h.mT.reshape(3, -1), h[:, 2]], lambda h: [h.amax(1)]])
@torch._inductor.config.patch(shape_padding=False)  # a GPU pads by timing, and a norm before a pad is declined
def test_other_readers_of_a_transposed_stream_see_its_layout(leak):
    fn, args = (
        after_a_convolution(rms, leak),
        (rand(3, N, 10, device=DEVICE), *(rand(*s, device=DEVICE) / 8 for s in ([N], [N, N]))),
    )
    run = checked(fn, *args, runner=compile_and_run)
    assert run.count() >= 3
    assert [each.stride() for each in run.output[1]] == [each.stride() for each in fn(*args)[1]]


@pytest.mark.parametrize("reduction", [torch.mean, torch.sum, torch.var])
def test_a_transposed_stream_may_be_reduced_to_one_number(reduction):
    fn = after_a_convolution(rms, lambda h: [reduction(h.abs())])
    args = rand(3, N, 10), rand(N), rand(N, N) / 8
    run = trace(fn, *args)
    torch.testing.assert_close(run.output[1], fn(*args)[1], rtol=0.02, atol=0)
    assert run.count() >= 3


MASKINGS = {
    "filled": lambda x, mask: x.masked_fill(mask, -2.0),
    "multiplied": lambda x, mask: x * mask,
    "cast": lambda x, mask: x * mask.to(x.dtype),
    "flat": lambda x, mask: torch.where(mask.view(-1, 1), 0.0, x.view(-1, N)).view_as(x),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_a_mask_of_rows_joins_the_norm(name):
    x, r, w, _ = inputs(device=DEVICE)
    mask = torch.rand(3, 5, 1, device=DEVICE) < 0.5
    if name in ("filled", "flat"):
        x.masked_fill_(mask, torch.nan)
    run = checked(
        lambda x, mask, r, w: rms(MASKINGS[name](x, mask) + r, w),
        x,
        mask,
        r,
        w,
        runner=compile_and_run if DEVICE == "cuda" else trace,
    )
    assert run.site.fused


CUTS = {
    "chunks": lambda table, each: (table[None] + each).chunk(3, 1),
    "widened": lambda table, each: (table + each.to(torch.promote_types(each.dtype, torch.float32))).chunk(3, 1),
    "unbound": lambda table, each: [part.unsqueeze(1) for part in (each.tanh() * table).unbind(1)],
    "sliced": lambda table, each: [(each + 1)[:, start : start + 1] for start in range(3)],
}


@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (3, False), (4, True)])
@pytest.mark.parametrize("cut", CUTS)
def test_vectors_that_are_cut_from_a_computed_tensor(cut, batch, dynamic):
    def fn(x, r, table, each):
        gate, scale, shift = CUTS[cut](table, each)
        h = (r + gate * x).to(x.dtype)
        return (F.layer_norm(h, (N,)) * (1 + scale) + shift).to(x.dtype), h

    run = checked(fn, *inputs(batch)[:2], rand(3, N), rand(batch, 3, N), dynamic=dynamic)
    assert run.count("add") == 1 and kernels(run) == [rows]


def test_complex_arithmetic_has_kernels_of_its_own_and_so_takes_nothing_from_a_norm():
    def fn(x, r, w, gate):
        return torch.view_as_complex(rms(x + r, w).unflatten(-1, (-1, 2))).conj() * 1j

    args = inputs(dtype=torch.float32)
    run = trace(fn, *args)
    torch.testing.assert_close(run.output, fn(*args))
    assert run.count("add") == 1
