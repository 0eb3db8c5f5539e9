"""A result that goes into a `cat` is written there, and RoPE after such a `cat` still joins its norms."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    assert_contract,
    checked,
    compile_and_run,
    in_float64,
    rand,
    rms,
    some,
    static_and_some_dynamic,
    trace,
)
from test_regions import kernels
from torch._inductor.utils import run_and_get_code

import fused_norm
from fused_norm.ops.norm_rope import norm_rope
from fused_norm.ops.placing import cat_in_place
from fused_norm.ops.rows import rows

N = 64


def inputs(batch=3, text=5, image=7, **options):
    tables = (rand(text + image, N, **options | {"dtype": torch.float32}) for _ in range(2))
    return rand(batch, text, 2, N, **options), rand(batch, image, 2, N, **options), rand(N, **options), *tables


def in_pairs(y, cos, sin):
    a, b = y.reshape(*y.shape[:-1], -1, 2).unbind(-1)
    return (y.to(cos.dtype) * cos + torch.stack([-b, a], -1).flatten(3).to(cos.dtype) * sin).to(y.dtype)


def in_halves(y, cos, sin):
    return (y * cos + torch.cat([-y[..., N // 2 :], y[..., : N // 2]], -1) * sin).to(y.dtype)


def heads_first(x):
    return x.transpose(1, 2)


JOINS = {
    "tokens": lambda a, b, w, *_: torch.cat([rms(a, w), rms(b, w)], 1),
    "LayerNorm": lambda a, b, w, *_: torch.cat([F.layer_norm(a, (N,), w, w), F.layer_norm(b, (N,))], 1),
    "modulated": lambda a, b, w, *_: torch.cat([rms(a, w) * a[:, :1, :1] + b[:, :1, :1], rms(b + b, w)], 1),
    "heads first": lambda a, b, w, *_: torch.cat([rms(heads_first(a), w), heads_first(rms(b, w))], 2),
    "PyTorch's RMSNorm, heads first": lambda a, b, w, *_: torch.cat(
        [F.rms_norm(heads_first(x), (N,), w, 1e-6) for x in (a, b)], 2
    ),
    "LayerNorm, heads first": lambda a, b, w, *_: torch.cat([F.layer_norm(heads_first(x), (N,)) for x in (a, b)], 2),
    "columns": lambda a, b, w, *_: torch.cat([rms(a, w), rms(b[:, : a.shape[1]], w)], -1),
    "samples": lambda a, b, w, *_: torch.cat([rms(a, w), rms(b[:, : a.shape[1]], w)]),
}
ROTATIONS = {
    "RoPE after": lambda a, b, w, cos, sin: in_pairs(
        torch.cat([rms(a, w), rms(b, w)], 1), cos[None, :, None], sin[None, :, None]
    ),
    "RoPE after, heads first": lambda a, b, w, cos, sin: in_halves(
        torch.cat([heads_first(rms(a, w)), heads_first(rms(b, w))], 2), cos, sin
    ),
    "RoPE after, at one position": lambda a, b, w, cos, sin: in_halves(
        torch.cat([rms(a, w), rms(b, w)], 1), cos[0], sin[0]
    ),
    "RoPE before": lambda a, b, w, cos, sin: torch.cat(
        [in_halves(heads_first(rms(x, w)), cos[: x.shape[1]], sin[: x.shape[1]]) for x in (a, b)], 2
    ),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", JOINS)
def test_norms_write_into_a_cat(name, batch):
    run = checked(JOINS[name], *inputs(batch))
    assert run.count() == 2 and kernels(run) == [rows, rows, cat_in_place]


@pytest.mark.parametrize(("name", "dynamic"), static_and_some_dynamic(ROTATIONS))
def test_rotated_heads_do_too(name, dynamic):
    run = checked(ROTATIONS[name], *inputs(), dynamic=dynamic)
    assert run.count("rope") == 2 and set(kernels(run)) == {norm_rope, cat_in_place}


def but_the_first(a, b, w, cos, sin):
    first, others = heads_first(rms(b, w)).split([2, b.shape[1] - 2], 2)
    return torch.cat([first, in_halves(others, cos[: b.shape[1] - 2], sin[: b.shape[1] - 2])], 2)


def but_the_last(a, b, w, cos, sin):
    y, count = rms(b, w), b.shape[1] - 2
    return torch.cat([in_pairs(y[:, :count], cos[:count, None], sin[:count, None]), y[:, count:]], 1)


@pytest.mark.parametrize(("fn", "dynamic"), static_and_some_dynamic([but_the_first, but_the_last]))
def test_rope_may_skip_some_tokens(fn, dynamic):
    def two_layers(a, b, *rest):
        return fn(a, b, *rest), fn(a, F.linear(b, b[0, 0, 0].expand(N, N)), *rest)

    run = checked(two_layers, *inputs(), dynamic=dynamic)
    assert run.count("rope") == 2 and torch.ops.aten.cat.default not in kernels(run)
    assert dynamic or kernels(run).count(torch.ops.aten.constant_pad_nd.default) == 2


@pytest.mark.parametrize("others", [slice(0, 4), slice(2, 6), slice(0, 7, 2)])
def test_but_not_move_them(others):
    def fn(a, b, w, cos, sin):
        y = rms(b, w)
        return torch.cat([in_pairs(y[:, :3], cos[:3, None], sin[:3, None]), y[:, others]], 1)

    assert not checked(fn, *inputs()).site.fused


def layer_norm_of_heads(a, b, w, *_):
    return F.layer_norm(heads_first(a), (N,), w, w)


@pytest.mark.parametrize("dynamic", [False, True])
def test_layer_norms_own_copy_is_made_as_it_stores(dynamic):
    run = checked(layer_norm_of_heads, *inputs(), dynamic=dynamic)
    assert kernels(run) == [rows, cat_in_place] and run.output.is_contiguous()


def copied(a, b, w, *_):
    return heads_first(F.silu(rms(a, w))).contiguous()


def test_a_copy_into_another_order_is_written_at_once():
    assert kernels(checked(copied, *inputs())) == [rows, cat_in_place]


def test_queries_and_keys_of_each_part_share_a_launch():
    def fn(a, b, w, cos, sin, *keys):
        return ROTATIONS["RoPE after"](a, b, w, cos, sin), ROTATIONS["RoPE after"](*keys, w, cos, sin)

    run = checked(fn, *inputs(), *inputs()[:2])
    assert run.count("rope") == 4 and kernels(run).count(norm_rope) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, w, *_: torch.cat([rms(a, w), b], 1) * 2,
        lambda a, b, w, *_: torch.cat([rms(a, w)] * 2, 1),
        lambda a, b, w, *_: torch.cat([rms(a, w), b.to(torch.promote_types(b.dtype, torch.float32))], 1),
        lambda a, b, w, *_: torch.cat([a[..., :3], rms(a, w)], -1),
        lambda a, b, w, *_: torch.cat([rms(a, w)[:, 1:], b], 1),
        lambda a, b, w, *_: torch.cat([rms(a, w).mT, b.mT], 1),
        lambda a, b, w, *_: rms(a.expand(2, *a.shape) + a, w).permute(3, 2, 1, 0, 4).contiguous(),
        lambda a, b, w, *_: torch.stack([rms(a, w), a], -1),
        lambda a, b, w, *_: (torch.cat([y := rms(a, w), b], 1), y),
    ],
    ids=["not_stored", "twice", "widened", "misaligned", "sliced", "across", "four_strides", "stacked", "read_again"],
)
def test_what_cannot_be_written_in_place_stays_with_inductor(fn):
    run = checked(fn, *inputs())
    assert not run.site.fused and cat_in_place not in kernels(run)


def test_nor_is_a_result_whose_bits_are_read_as_another_type():
    def fn(a, b, w, *_):
        return torch.cat([rms(a, w).view(torch.int16), b.view(torch.int16)], 1)

    args = inputs()
    run = trace(fn, *args)
    assert cat_in_place not in kernels(run)
    torch.testing.assert_close(run.output.view(torch.bfloat16), fn(*args).view(torch.bfloat16))


def beside_others(a, b, w, *_):
    joined = torch.cat([b, rms(a, w), b.relu(), F.linear(b, w.expand(N, N) / N)], 1)
    return joined, joined.sum(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    some(
        [
            JOINS["heads first"],
            JOINS["columns"],
            ROTATIONS["RoPE after, heads first"],
            beside_others,
            copied,
            but_the_first,
            layer_norm_of_heads,
        ],
        every=2,
    ),
)
def test_compiled_with_changing_shapes(fn):
    compiled = torch.compile(fn, backend=fused_norm.fused_norm_backend)
    for sizes in (3, 5, 7), (2, 4, 9), (4, 30, 50):
        args = inputs(*sizes, device=DEVICE)
        with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
            assert_contract(compiled(*args), fn(*args), fn(*in_float64(args)))
        assert all(site.fused for site in report.sites)


@pytest.mark.slow
def test_writing_to_a_cat_changes_none_of_its_parts():
    def fn(a, b, w, *_):
        joined = torch.cat([part := b.relu(), rms(a, w)], 1)
        square = w.expand(N, N) / N
        joined[:, torch.arange(2, device=a.device)] = F.linear(joined, square)[:, :2]
        return joined, part + F.linear(joined, square)[:, :1]

    assert checked(fn, *inputs(device=DEVICE), runner=compile_and_run).site.fused


@pytest.mark.slow
@pytest.mark.parametrize("fn", [JOINS["modulated"], ROTATIONS["RoPE after"], ROTATIONS["RoPE after, at one position"]])
def test_nothing_is_copied(fn):
    run, (code,) = run_and_get_code(lambda: checked(fn, *inputs(device=DEVICE), runner=compile_and_run))
    assert run.count() == 2
    assert "async_compile.cpp_pybinding(" not in code and "async_compile.triton(" not in code


@pytest.mark.parametrize(("dim", "dynamic", "in_place"), [(-1, False, True), (1, False, False), (-1, True, False)])
def test_an_activation_is_written_into_its_cat_by_the_gemm(dim, dynamic, in_place):
    def single_block(x, w, up, attended):
        joined = torch.cat([attended @ up @ up.T, F.gelu(F.linear(rms(x, w), up), approximate="tanh")], dim)
        return joined @ joined.mT

    args = [rand(*shape, device=DEVICE) for shape in ((2, 40, 64), (64,), (128, 64), (2, 40, 128))]
    assert checked(single_block, *args, runner=compile_and_run, force=True, dynamic=dynamic).count("activation") == 1
    (graph,) = trace(single_block, *args, force=True, dynamic=dynamic).graphs
    assert any(node.kwargs.get("output_stride") == 256 for node in graph.nodes) == in_place
