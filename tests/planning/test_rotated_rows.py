"""RoPE in the row kernel: after a norm of all the heads, after LayerNorm, and in forms that the RoPE kernel lacks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, checked, compile_and_run, decoder, rand, rms, tokens
from test_rope_rules import chunked, half_split, interleaved, partial_pairs

from fused_norm.ops.rows import rows
from fused_norm.patterns import pair_mix

HEAD = 32


def assigned(y, cos, sin):
    (a, b), cos, sin, result = y.unflatten(-1, (-1, 2)).unbind(-1), cos[..., ::2], sin[..., 1::2], torch.empty_like(y)
    result[..., ::2], result[..., 1::2] = a * cos - b * sin, a * sin + b * cos
    return result


def matrices(y, table, _):
    return (table.unflatten(-1, (-1, 2, 2)) * y.unflatten(-1, (-1, 1, 2))).sum(-1).flatten(-2)


def matrix_columns(y, table, _):
    table, pairs = table.unflatten(-1, (-1, 2, 2)), y.unflatten(-1, (-1, 1, 2))
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(-2)


def backwards(y, cos, sin):
    return y * cos + torch.cat([y[..., HEAD // 2 :], -y[..., : HEAD // 2]], -1) * sin.half().to(sin.dtype)


ENTRIES = {half_split: 32, chunked: 16, interleaved: 32, partial_pairs: 4, assigned: 32, matrices: 64, backwards: 32}


def all_heads(rotate):
    def fn(x, w, cos, sin):
        return rotate(rms(x, w).unflatten(-1, (-1, HEAD)), cos[:, :, None], sin[:, :, None])

    return fn


def heads_first(x, w, cos, sin):
    return half_split(rms(x, w).unflatten(-1, (-1, HEAD)).transpose(1, 2), cos[:, None], sin[:, None])


def each_head(x, w, cos, sin):
    y = F.layer_norm(x.unflatten(-1, (-1, HEAD)), (HEAD,), w[:HEAD], w[-HEAD:])
    return matrix_columns(y, cos[:, :, None], sin)


def inputs(entries=HEAD, batch=3, length=5, tables=1, **options):
    shapes = (batch, length, 4 * HEAD), (4 * HEAD,), (tables, length, entries), (tables, length, entries)
    return [rand(*shape, **options) for shape in shapes]


def kernels(run):
    return [node.target for node in run.graphs[0].nodes if not getattr(node.target, "is_view", True)]


@pytest.mark.parametrize("rotate", ENTRIES, ids=lambda each: each.__name__)
def test_any_spelling_joins_a_norm_of_all_the_heads(rotate):
    assert checked(all_heads(rotate), *inputs(ENTRIES[rotate])).count("rope") == 1


@pytest.mark.parametrize(("batch", "length", "tables"), [(1, 1, 1), (3, 1, 3), (3, 5, 1), (4, 4, 4)])
def test_tables_in_the_usual_form_are_read_where_they_lie(batch, length, tables):
    assert kernels(checked(heads_first, *inputs(batch=batch, length=length, tables=tables))) == [rows]


@pytest.mark.parametrize(
    ("fn", "entries", "dynamic"), [(heads_first, 32, True), (all_heads(assigned), 32, False), (each_head, 64, True)]
)
def test_compiled(fn, entries, dynamic):
    assert checked(fn, *inputs(entries, device=DEVICE), runner=compile_and_run, dynamic=dynamic).count("rope") == 1


def test_other_tables_are_built_once_for_all_layers_and_not_shared_with_different_ones():
    def layers(x, w, cos, sin):
        fn = all_heads(chunked)
        return fn(x[:1], w, cos, sin), fn(x[1:2] @ w.diag(), w, cos, sin), fn(x[2:] @ w.diag(), w, sin, cos)

    run = checked(layers, *inputs(16))
    assert (run.count("rope"), kernels(run).count(torch.ops.aten.cat.default)) == (3, 4)


def test_a_table_that_lies_by_columns():
    x, w, cos, sin = inputs(16)
    assert checked(all_heads(chunked), x, w, cos.mT.contiguous().mT, sin.mT.contiguous().mT).count("rope") == 1


def test_the_sum_before_it_is_stored_too():
    def fn(x, w, cos, sin):
        return heads_first(h := x + w, w, cos, sin), h

    assert kernels(checked(fn, *inputs())) == [rows]


@pytest.mark.parametrize(
    ("rotate", "reason"),
    [
        (lambda y, cos, sin: half_split(y, cos.expand(-1, -1, 4, -1) + y.new_ones(4, 1).cumsum(0), sin), "differ"),
        (
            lambda y, cos, sin: torch.cat([half_split(y[..., :24], cos[..., :24], sin[..., :24]), y[..., 24:]], -1),
            "two",
        ),
        (lambda *args: half_split(*args).sum(), "never stores"),
    ],
)
def test_guards_give_their_reasons(rotate, reason):
    site = checked(all_heads(rotate), *inputs()).site
    assert "rope" not in site.absorbed and reason in site.reason


def test_tables_are_built_on_the_kernels_stream():
    def fn(x, w, cos, sin):
        with torch.fx.traceback.annotate({"stream": 1}):
            return chunked(rms(x, w).view(5, 4, HEAD), cos, sin)

    run = checked(fn, rand(5, 4 * HEAD), rand(4 * HEAD), rand(5, 1, 16), rand(5, 1, 16))
    launches = [node for node in run.graphs[0].nodes if not getattr(node.target, "is_view", True)]
    assert run.count("rope") == 1 and all(node.meta.get("custom") == {"stream": 1} for node in launches)


def test_olmo2():
    assert checked(decoder("olmo2"), tokens(2, 9)).count("rope") == 4


def test_l2_norms_share_a_kernel():
    def unit(x):
        return (x.float() * torch.rsqrt(x.float().pow(2).sum(-1, keepdim=True) + 1e-6)).to(x.dtype)

    run = checked(lambda x, h, rate: unit(h + rate * (unit(x) - h)), rand(5, 64), rand(5, 64), rand(64))
    assert (run.count(), kernels(run)) == (2, [rows])


def test_an_l2_norm_of_the_keys_does_not_join_the_rope_kernel():
    def both(q, k, w, cos, sin):
        unit = (k.float() * torch.rsqrt(k.float().pow(2).sum(-1, keepdim=True) + 1e-6)).to(k.dtype)
        return half_split(rms(q, w), cos, sin), half_split(unit * w, cos, sin)

    assert checked(both, rand(5, 2, 64), rand(5, 2, 64), rand(64), rand(5, 1, 64), rand(5, 1, 64)).count("rope") == 2


def test_a_weighted_sum_of_a_row_is_no_rotation():
    run = checked(lambda x, w, t: (rms(x, w) * t).sum(-1, keepdim=True), rand(50, 64), rand(64), rand(50, 64))
    assert not run.count("rope")


def test_the_terms_of_an_outer_product_are_not_listed(monkeypatch):
    counts, array = [], pair_mix._array
    monkeypatch.setattr(pair_mix, "_array", lambda sums: counts.append(len(sums)) or array(sums))
    checked(lambda x, w, t: (rms(x, w).view(5, 64, 1) * t).sum(-2), rand(5, 64), rand(64), rand(64, 64))
    assert max(counts) == 64


@pytest.mark.parametrize("of_each_head", [False, True])
def test_it_ends_before_a_copy_into_a_cache(of_each_head):
    def fn(x, w, cos, sin, cache):
        y = rms(x.view(3, 5, 4, HEAD), w[:HEAD]) if of_each_head else rms(x, w).view(3, 5, 4, HEAD)
        cache[:, 2:7] = half_split(y, cos[:, :, None], sin[:, :, None])
        return cache * 2

    assert checked(fn, *inputs(), rand(3, 9, 4, HEAD), force=True).count("rope") == 1


def test_a_rotation_by_assignment_stays_after_a_cat_of_tokens():
    def fn(text, image, w, cos, sin):
        y = torch.cat([rms(text, w), rms(image, w)], 1)
        a, b, result = y[..., ::2], y[..., 1::2], torch.empty_like(y)
        result[..., ::2], result[..., 1::2] = a * cos - b * sin, a * sin + b * cos
        return result

    assert not checked(fn, rand(2, 3, 2, 64), rand(2, 5, 2, 64), rand(64), rand(8, 1, 32), rand(8, 1, 32)).count("rope")
