"""Per-head norm -> RoPE, however it is spelled, and what only resembles it."""

import pytest
import torch
from helpers import (
    DEVICE,
    assert_contract,
    checked,
    compile_and_run,
    decoder,
    in_float64,
    interpreting_backend,
    rand,
    rms,
    static_and_some_dynamic,
    tokens,
    trace,
)

import fused_norm
from fused_norm.ops.norm_rope import norm_rope


def half_split(y, cos, sin):
    half = y.shape[-1] // 2
    return y * cos + torch.cat([-y[..., half:], y[..., :half]], -1) * sin


def chunked(y, cos, sin):
    a, b = y.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, sin * a + cos * b], -1).to(y.dtype)


def interleaved(y, cos, sin):
    return y * cos + torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2) * sin


def unbound_pairs(y, cos, sin):
    a, b = y.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def partial(y, cos, sin):
    return torch.cat([half_split(y[..., : cos.shape[-1]], cos, sin), y[..., cos.shape[-1] :]], -1)


def partial_pairs(y, cos, sin):
    turned, rest = y.split([2 * cos.shape[-1], y.shape[-1] - 2 * cos.shape[-1]], -1)
    return torch.cat([unbound_pairs(turned, cos, sin), rest], -1)


ENTRIES = {half_split: 64, chunked: 32, interleaved: 64, unbound_pairs: 32, partial: 24, partial_pairs: 8}


def attention_inputs(rotate, repeats=1):
    def run(qkv, q_weight, k_weight, cos, sin):
        q, k, _ = qkv.unflatten(-1, (-1, q_weight.shape[0])).split([4, 2, 2], 2)
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
        q, k = (rotate(rms(x, weight).transpose(1, 2), cos, sin) for x, weight in ((q, q_weight), (k, k_weight)))
        return q, k.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2) if repeats > 1 else k

    return run


def inputs(entries=64, batch=3, length=5, tables=1, width=64, **kwargs):
    shapes = (batch, length, 8 * width), (width,), (width,), (tables, length, entries), (tables, length, entries)
    return [rand(*shape, **kwargs) for shape in shapes]


def launches(run):
    return sum(node.target is norm_rope for node in run.graphs[0].nodes)


@pytest.mark.parametrize(("rotate", "dynamic"), static_and_some_dynamic(ENTRIES, every=5))
def test_queries_and_keys_share_a_launch(rotate, dynamic):
    run = checked(attention_inputs(rotate), *inputs(ENTRIES[rotate]), dynamic=dynamic)
    assert (run.count("rope"), launches(run)) == (2, 1)


@pytest.mark.parametrize(("batch", "length", "tables"), [(1, 1, 1), (3, 1, 1), (3, 1, 3), (1, 5, 1), (3, 5, 3)])
def test_nothing_but_views_is_left_around_the_launch(batch, length, tables):
    fn, args = attention_inputs(half_split, repeats=3), inputs(batch=batch, length=length, tables=tables)
    run = checked(fn, *args)
    ops = [node.target for node in run.graphs[0].nodes if hasattr(node.target, "is_view")]
    assert [op for op in ops if not op.is_view] == [norm_rope]


@pytest.mark.parametrize(
    ("shape", "table"), [((64,), (64,)), ((7, 64), (7, 64)), ((7, 3, 64), (7, 1, 64)), ((2, 7, 64), (2, 7, 64))]
)
def test_other_ranks(shape, table):
    run = checked(
        lambda x, w, cos, sin: half_split(rms(x, w), cos, sin), rand(*shape), rand(64), rand(*table), rand(*table)
    )
    assert run.count("rope") == 1


@pytest.mark.parametrize(
    "rotate",
    [
        lambda y, cos, sin: half_split(y, cos, -sin) - y,
        lambda y, cos, sin: y * cos + torch.cat([y[..., 32:], -y[..., :32]], -1) * sin,
        lambda y, cos, sin: y * cos + torch.cat([-y[..., 16:], y[..., :16]], -1) * sin,
        lambda y, cos, sin: y * cos + torch.cat([-y[:, 1:], y[:, :1]], 1) * sin,
        lambda y, cos, sin: torch.add(y * cos, torch.cat([-y[..., 32:], y[..., :32]], -1) * sin, alpha=2),
        lambda y, cos, sin: half_split(y, cos, y),
        lambda y, cos, sin: half_split(y, cos, cos),
        lambda y, cos, sin: half_split(y, cos[..., :1], sin),
        lambda y, cos, sin: half_split(y, cos[None].expand(2, -1, -1, -1, -1), sin),
    ],
)
def test_near_misses_keep_their_meaning(rotate):
    assert launches(checked(attention_inputs(rotate), *inputs(), force=True)) == 0


@pytest.mark.parametrize(
    ("rotate", "args", "reason"),
    [
        (partial, inputs(6), "multiples of 4"),
        (half_split, inputs(1024, width=1024), "takes 16 to 512"),
        (lambda y, cos, sin: half_split(y, cos, sin.half()), inputs(), "different dtypes"),
        (lambda y, cos, sin: half_split(y, cos[..., 1:65], sin[..., 1:65]), inputs(128), "not contiguous"),
        (lambda *args: half_split(*args).sum(), inputs(), "never stores RoPE's result"),
    ],
)
def test_guards_give_their_reasons(rotate, args, reason):
    assert [reason in site.reason for site in checked(attention_inputs(rotate), *args).sites] == [True, True]


def test_tensors_that_differ_or_depend_on_each_other_launch_apart():
    def other_eps(q, k, w, cos, sin):
        return half_split(rms(q, w), cos, sin), half_split(rms(k, w, eps=0.5), cos, sin)

    def in_turn(q, k, w, cos, sin):
        return half_split(rms(half_split(rms(q, w), cos, sin) @ k[0].T @ k[0], w), cos, sin)

    args = rand(5, 2, 64), rand(5, 2, 64), rand(64), rand(5, 1, 64), rand(5, 1, 64)
    assert [launches(checked(fn, *args)) for fn in (other_eps, in_turn)] == [2, 2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_tables_in_one_tensor_of_pairs_are_copied_once_for_all_layers(dynamic):
    def rotated(x, pairs):
        y, pairs = x.to(pairs.dtype).unflatten(-1, (-1, 2)), pairs[: x.shape[1], None]
        real = y[..., 0] * pairs[..., 0] - y[..., 1] * pairs[..., 1]
        return torch.stack([real, y[..., 1] * pairs[..., 0] + y[..., 0] * pairs[..., 1]], -1).flatten(-2).type_as(x)

    def layers(x, w, to_q, to_k, pairs):
        for _ in range(2):
            q, k = (rotated(rms(x @ each, w), pairs) for each in (to_q, to_k))
            x = torch.nn.functional.scaled_dot_product_attention(q, k, x)
        return x

    args = rand(2, 6, 4, 64), rand(64), rand(64, 64), rand(64, 64), rand(9, 32, 2, dtype=torch.float32) * 0.5
    run = checked(layers, *args, dynamic=dynamic)
    copies = run.graphs[0].find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    assert (run.count("rope"), launches(run), len(copies)) == (4, 2, 2)


@pytest.mark.parametrize(("start", "count"), [(0, 1), (1, 2)])
def test_tables_that_are_sliced_for_each_tensor_share_a_launch_if_the_slices_agree(start, count):
    def both(q, k, w, cos, sin):
        q = half_split(rms(q, w), cos[:5, None], sin[:5, None])
        return q, half_split(rms(k, w), cos[:5, None], sin[start : start + 5, None])

    assert launches(checked(both, rand(5, 4, 64), rand(5, 2, 64), rand(64), rand(9, 64), rand(9, 64))) == count


@pytest.mark.slow
def test_compiled_with_strided_tables():
    fn = attention_inputs(lambda y, cos, sin: half_split(y, cos[..., ::2], sin[..., 1::2]))
    assert checked(fn, *inputs(128, device=DEVICE), runner=compile_and_run).count("rope") == 2


def test_its_switch():
    assert "config.rope is off" in trace(attention_inputs(half_split), *inputs(), rope=False).sites[0].reason


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_models_by_default(family):
    run = checked(decoder(family, num_key_value_heads=1), tokens(2, 9))
    assert (run.count("rope"), launches(run)) == (4, 2)


@pytest.mark.slow
def test_compiled_with_changing_shapes_and_offsets():
    fn = attention_inputs(partial, repeats=2)
    compiled = torch.compile(fn, backend="fused_norm", dynamic=True)
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        for batch, length, offset in [(3, 5, 0), (6, 7, 0), (5, 3, 3)]:
            qkv, *others = inputs(24, batch, length, device=DEVICE)
            args = qkv.new_empty(qkv.numel() + offset)[offset:].view_as(qkv).copy_(qkv), *others
            assert_contract(compiled(*args), fn(*args), fn(*in_float64(args)))
    assert report.sites and all("rope" in site.absorbed for site in report.sites)


def test_training_saves_rstd():
    fn, args = attention_inputs(half_split, repeats=2), inputs(device=DEVICE)

    def gradients(outputs, leaves):
        return torch.autograd.grad(outputs, leaves[:3], [torch.ones_like(each) for each in outputs])

    with torch.enable_grad():
        leaves, exact = (
            [each.requires_grad_(index < 3) for index, each in enumerate(group)] for group in (args, in_float64(args))
        )
        run = compile_and_run(fn, *leaves)
        assert_contract(gradients(run.output, leaves), gradients(fn(*leaves), leaves), gradients(fn(*exact), exact))
    assert run.count("rope") == 2


@pytest.mark.parametrize(
    ("fn", "shape", "table"),
    [
        (lambda y, table: (y * (1 + table)).half(), (1, 64), (1, 9, 64)),
        (lambda y, table: half_split(y, table, table.sin()), (1, 1, 64), (1, 1, 1, 64)),
        (lambda y, table: half_split(y, table, table.sin()), (64,), (7, 64)),
        (lambda y, table: ((pair := y[..., :2])[..., 0] + pair[..., 1]).half(), (3, 64), (1,)),
    ],
)
def test_dimensions_that_come_or_go_end_the_reading(fn, shape, table):
    run = checked(
        lambda x, w, table: fn(rms(x, w), table),
        *(rand(*each, dtype=torch.float32) for each in (shape, (64,), table)),
        force=True,
    )
    assert run.site.fused and "rope" not in run.site.absorbed


def test_a_batch_is_not_taken_for_copies():
    def shared_prefix(k, w, cos, sin, queries):
        return half_split(rms(k, w), cos, sin).unsqueeze(0).expand(len(queries), -1, -1, -1).contiguous()

    graphs, args = [], (rand(5, 2, 64), rand(64), rand(5, 1, 64), rand(5, 1, 64))
    compiled = torch.compile(shared_prefix, backend=interpreting_backend(graphs), dynamic=True)
    with fused_norm.config.patch(emulate="sm_90", force=True):
        assert [len(compiled(*args, rand(batch))) for batch in (3, 4, 7)] == [3, 4, 7]
    assert len(graphs) == 1


def test_under_autocast_repeated_keys_still_share_the_launch():
    model = decoder("qwen3", torch.float32, num_attention_heads=4)
    with torch.autocast("cpu", torch.bfloat16):
        run = checked(model, tokens(2, 9))
    assert (run.count("rope"), launches(run)) == (4, 2)
