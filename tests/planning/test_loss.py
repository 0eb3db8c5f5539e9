"""A head with its cross-entropy, with whole logits and in chunks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_contract, error, in_float64, rand, rms, static_and_some_dynamic, trace, weight
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from training_cases import calls, checked, gradients, wide

from fused_norm.ops import head_launcher
from fused_norm.ops.head import head
from fused_norm.ops.shapes import hint

ROWS, WIDTH, VOCABULARY = 200, 64, 520


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(head_launcher, "_FEWEST_ROWS", 64)
    monkeypatch.setattr(head_launcher, "_FEWEST_ROWS_IN_FP32", 64)


def inputs(dtype=torch.bfloat16):
    labels = torch.randint(VOCABULARY, (ROWS,)).index_fill(0, torch.arange(0, ROWS, 3), -100)
    floats = rand(ROWS, WIDTH, dtype=dtype), rand(WIDTH, dtype=dtype), 3 * weight(VOCABULARY, WIDTH, dtype=dtype)
    return *floats, rand(VOCABULARY, dtype=dtype), labels


def loss_of(finish=lambda logits, labels: F.cross_entropy(wide(logits), labels), cap=lambda logits: logits):
    return lambda h, gamma, w, bias, labels: finish(cap(F.linear(rms(h, gamma), w, bias)), labels)


def with_options(**options):
    return loss_of(lambda logits, labels: F.cross_entropy(wide(logits), labels, **options))


def shifted(logits, labels):
    """As transformers has it, with `num_items_in_batch`."""
    logits, labels = logits.view(2, -1, VOCABULARY), F.pad(labels.view(2, -1), (0, 1), value=-100)[:, 1:]
    return F.cross_entropy(wide(logits).view(-1, VOCABULARY), labels.reshape(-1), reduction="sum") / (labels >= 0).sum()


def picked(logits, labels):
    return wide(logits).view(2, -1, VOCABULARY).log_softmax(-1).gather(-1, labels.clamp_min(0).view(2, -1, 1))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1e-3, 1e-3)


IN_CHUNKS = {
    "mean": loss_of(),
    "sum": with_options(reduction="sum"),
    "smoothed": with_options(label_smoothing=0.1),
    "another index ignored": loss_of(lambda logits, labels: F.cross_entropy(wide(logits), labels.abs(), ignore_index=100)),
    "soft cap": loss_of(cap=lambda logits: torch.tanh(logits / 3) * 3),
    "temperature": loss_of(cap=lambda logits: wide(logits) / 0.7),
    "shifted": loss_of(shifted),
    "perplexity": loss_of(lambda logits, labels: F.cross_entropy(wide(logits), labels).exp()),
    "a weight by columns": lambda h, gamma, w, bias, labels: F.cross_entropy(wide(rms(h, gamma) @ w.T.contiguous() + bias), labels),
}  # fmt: skip
KEPT = {
    "no reduction": (with_options(reduction="none"), "how each row counts"),
    "logits returned": (loss_of(lambda logits, labels: (F.cross_entropy(wide(logits), labels), logits)), "more than the loss"),
    "capped logits returned": (
        loss_of(lambda logits, labels: (F.cross_entropy(wide(logits), labels, label_smoothing=0.2), logits), lambda x: torch.tanh(x / 3) * 3),
        "more than the loss",
    ),
    "class weights": (
        loss_of(lambda logits, labels: F.cross_entropy(wide(logits), labels, torch.linspace(1, 2, VOCABULARY).to(wide(logits)))),
        "kept",
    ),
    "log-probabilities": (loss_of(picked), "kept"),
    "focal": (loss_of(lambda logits, labels: F.cross_entropy(wide(logits), labels, reduction="none").square().mean()), "how each row counts"),
    "a clipped gradient": (loss_of(cap=Clipped.apply), "how each row counts"),
    "checkpointed": (lambda *args: checkpoint(loss_of(), *args, use_reentrant=False), "checkpoint"),
}  # fmt: skip


def assert_loss(outputs, fn, args):
    """Eager's error in a single number may be small by luck."""
    for ours, eager, truth in zip(*map(tree_leaves, (outputs, fn(*args), fn(*in_float64(args)))), strict=True):
        if ours.ndim or error(ours, truth) > 2e-4:
            assert_contract(ours, eager, truth)


def check(fn, *args, **settings):
    """The site, and our op."""
    run, _ = checked(fn, *args, force=True, **settings)
    assert_loss(run.output, fn, args)
    (site,) = (site for site in run.sites if site.kind == "loss")
    assert site.fused and {"gemm", "loss"} <= site.absorbed
    assert not calls(run.graphs, torch.ops.aten.amax.default)
    return site, run


def has_whole_logits(run):
    values = (node.meta.get("val") for graph in run.graphs for node in graph.nodes)
    return any(torch.is_tensor(each) and each.numel() == ROWS * VOCABULARY for each in values)


@pytest.mark.parametrize(("name", "dynamic"), static_and_some_dynamic(IN_CHUNKS))
@pytest.mark.every_case
def test_logits_that_are_no_output_never_exist_whole(name, dynamic):
    site, run = check(IN_CHUNKS[name], *inputs(), dynamic=dynamic)
    assert "backward" in site.absorbed and not has_whole_logits(run)


@pytest.mark.parametrize(("name", "dynamic"), static_and_some_dynamic(KEPT))
@pytest.mark.every_case
def test_any_other_loss_keeps_its_logits_and_says_why(name, dynamic):
    fn, reason = KEPT[name]
    site, run = check(fn, *inputs(), dynamic=dynamic)
    assert reason in site.reason and has_whole_logits(run)


def test_float16_keeps_its_logits():
    assert "float16" in check(loss_of(), *inputs(torch.float16))[0].reason


def test_a_frozen_head_gets_no_gradient():
    (node,) = calls(check(loss_of(), *inputs(), frozen=(2, 3))[1].graphs, head)
    assert [each.shape[1] for each in node.meta["val"]] == [1, 1, 1, WIDTH]


def test_under_autocast():
    def fn(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return loss_of()(*args)

    assert not has_whole_logits(check(fn, *inputs(torch.float32))[1])


@pytest.mark.parametrize("fn", [loss_of(), loss_of(picked)], ids=["loss", "log-probabilities"])
def test_without_gradients(fn):
    args = inputs()
    run = trace(fn, *args, force=True)
    assert_loss(run.output, fn, args)
    assert run.count("loss") == 1 and not has_whole_logits(run)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_batch_with_every_label_ignored(reduction):
    fn, (*floats, labels), outputs = with_options(reduction=reduction), inputs(), []
    args = *floats, torch.full_like(labels, -100)
    ours = gradients(lambda *leaves: outputs.append(trace(fn, *leaves, force=True).output) or outputs[0], args)
    torch.testing.assert_close((outputs[0], *ours), (fn(*args), *gradients(fn, args)), equal_nan=True, atol=0, rtol=0)


def test_no_labels_to_divide_by_give_gradients_of_zero():
    fn, (*floats, labels) = with_options(reduction="sum"), inputs()
    ours = gradients(
        lambda *leaves: trace(fn, *leaves, force=True).output / 0, (*floats, torch.full_like(labels, -100))
    )
    assert not any(each.count_nonzero() for each in ours)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("cap", [lambda x: torch.tanh(x / 30) * 30, lambda x: x / 1.1], ids=["soft cap", "scale"])
@pytest.mark.every_case
def test_the_small_loss_of_a_confident_model(cap, reduction):
    h, gamma, w, bias, labels = inputs()
    h = (8 * F.normalize(w[labels].float()) + 0.2 * h).to(h)
    fn = loss_of(lambda logits, labels: F.cross_entropy(wide(logits), labels, reduction=reduction), cap)
    args = h, torch.full_like(gamma, 2.5), w / 3, 0 * bias, labels
    ours = gradients(lambda *leaves: trace(fn, *leaves, force=True).output, args)
    for mine, eager, truth in zip(ours, gradients(fn, args), gradients(fn, in_float64(args)), strict=True):
        assert error(mine, truth) <= 2 * error(eager, truth)  # a few rows decide it, so it varies more than usual


def saved_rows(fn, args, **settings):
    run, _ = checked(fn, *args, force=True, **settings)
    values = (node.meta["val"] for node in run.graphs[-1].find_nodes(op="placeholder"))
    return sum(torch.is_tensor(each) and list(map(hint, each.shape)) == [ROWS, WIDTH] for each in values)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.every_case
def test_the_last_norms_outputs_make_room_for_a_chunk(dynamic):
    def deep(h, gamma, w, bias, labels, square):
        for _ in range(5):
            h = h + F.linear(rms(h, gamma), square)
        return loss_of()(h, gamma, w, bias, labels)

    args = *inputs(), weight(WIDTH, WIDTH) / 4
    assert saved_rows(deep, args, dynamic=dynamic) <= saved_rows(deep, args, dynamic=dynamic, loss=False) - 3


def test_logits_far_from_zero_and_classes_that_are_ruled_out():
    h, gamma, w, bias, labels = inputs()
    bias = (bias - 300).index_fill(0, torch.arange(256, 512), -torch.inf)
    args, fn = (h, gamma, w, bias, labels.clamp_max(255)), loss_of()
    torch.testing.assert_close(trace(fn, *args, force=True).output, fn(*args), rtol=0.02, atol=0)


def test_a_label_out_of_range_fails_as_in_eager():
    *floats, labels = inputs()
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        trace(loss_of(), *floats, labels.index_fill(0, torch.tensor(1), VOCABULARY), force=True)


@pytest.mark.parametrize(
    ("classes", "settings", "reason"),
    [
        (517, {}, "multiples of 8"),
        (520, {"loss": False}, "config.loss is off"),
        (520, {"batch_invariant": True}, "batch_invariant"),
        (520, {}, "not faster"),
    ],
)
def test_guards(classes, settings, reason):
    h, gamma, w, bias, labels = inputs()
    run = trace(loss_of(), h, gamma, w[:classes], bias[:classes], labels.clamp_max(classes - 1), **settings)
    assert [(site.fused, reason in site.reason) for site in run.sites if site.kind == "loss"] == [(False, True)]
