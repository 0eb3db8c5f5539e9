"""A convolution that only embeds patches becomes a matrix product."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, checked, compile_and_run, rand


def tokens_of(embedded):
    return embedded.flatten(2).mT


def stem(tokens=tokens_of, **options):
    def fn(image, kernel, bias):
        convolve = F.conv2d if image.ndim == 4 else F.conv3d
        x = tokens(convolve(image, kernel, bias, **{"stride": kernel.shape[2:]} | options))
        x = torch.cat([x[..., :1, :].new_ones(*x.shape[:-2], 1, x.shape[-1]), x], -2)
        return F.layer_norm(x, x.shape[-1:])

    return fn


def inputs(image=(2, 3, 8, 12), patch=(4, 4), channels=3, has_bias=True, **options):
    return rand(*image, **options), rand(16, channels, *patch, **options), rand(16, **options) if has_bias else None


def convolutions(run):
    return len(run.graphs[0].find_nodes(op="call_function", target=torch.ops.aten.convolution.default))


@pytest.mark.parametrize(
    ("fn", "sizes"),
    [
        (stem(), {}),
        (stem(lambda x: x.permute(0, 2, 3, 1)), {"patch": (2, 3), "has_bias": False}),
        (stem(lambda x: x.view(-1, 16)), {"image": (5, 3, 2, 4, 4), "patch": (2, 4, 4)}),
    ],
)
def test_patches_are_multiplied(fn, sizes):
    assert convolutions(checked(fn, *inputs(**sizes))) == 0


@pytest.mark.parametrize(
    ("fn", "sizes"),
    [
        (stem(stride=(2, 2)), {}),
        (stem(padding=(2, 2)), {}),
        (stem(groups=2), {"image": (2, 6, 8, 12)}),
        (stem(), {"image": (2, 3, 9, 12)}),
        (stem(), {"dtype": torch.float32}),
        (stem(lambda x: x.permute(0, 3, 2, 1)), {}),
        (stem(lambda x: x.flatten(2)), {"image": (2, 3, 16, 16)}),
        (stem(lambda x: tokens_of(x)[:, 1:]), {}),
    ],
)
def test_other_convolutions_and_views_stay(fn, sizes):
    assert convolutions(checked(fn, *inputs(**sizes))) == 1


def test_compiled_with_a_dynamic_batch_in_channels_last():
    image, *others = inputs(patch=(2, 3), device=DEVICE)
    torch._dynamo.mark_dynamic(image := image.to(memory_format=torch.channels_last), 0)
    assert checked(stem(), image, *others, runner=compile_and_run).sites


def test_the_product_runs_on_the_convolutions_stream():
    def fn(*args):
        with torch.fx.traceback.annotate({"stream": 1}):
            return stem()(*args)

    run = checked(fn, *inputs(patch=(2, 3)))
    calls = [node for node in run.graphs[0].nodes if node.op == "call_function"]
    assert convolutions(run) == 0 and all(node.meta.get("custom") == {"stream": 1} for node in calls)


def test_returned_copies_of_transposed_tokens_stay_apart():
    def fn(x):
        tokens = x.mT
        return F.layer_norm(tokens.contiguous(), (1024,)), tokens.contiguous(), tokens.contiguous()

    _, first, second = compile_and_run(fn, rand(1024, 1024, device=DEVICE)).output
    assert first.data_ptr() != second.data_ptr()


def test_so_do_those_of_patches():
    def fn(image, kernel, bias):
        tokens = tokens_of(F.conv2d(image, kernel, bias, stride=4))
        return F.layer_norm(tokens.contiguous(), (16,)), tokens.contiguous(), tokens.contiguous()

    _, first, second = compile_and_run(fn, *inputs(device=DEVICE)).output
    assert first.data_ptr() != second.data_ptr()
