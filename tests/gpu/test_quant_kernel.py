"""The quantizing row kernel, bit for bit against eager on the values that it stored. `make sanitize` runs this too."""

from dataclasses import replace

import pytest
import torch
from helpers import error, rand
from kernel_cases import QUANT_SPECS, spec
from quantizers import QUANTIZERS, assert_same_bits, edge_weights, every_step, quant_spec, recipe_of, with_recipe

from fused_norm.ops import quant_reference
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.patterns.terms import cast
from fused_norm.program.recipe import dtype_named, swizzled_shape
from fused_norm.program.reference import evaluate

MARGIN, POISON = 64, 0xA5


def run(row, x, residual, weight, scale):
    """y, the codes and the scales. The last two are flat, and had poison in and around them."""
    recipe, (rows, width) = row.recipe, x.shape
    groups = width // recipe.group
    counts = {"scalar": 1, "swizzled": torch.Size(swizzled_shape(rows, groups)).numel()}
    sizes = [(recipe.encoding.dtype, rows * width * recipe.encoding.bits // 8)]
    sizes += [(term[1], counts.get(layout, rows * groups)) for term, layout in recipe.scales]
    buffers = [
        torch.full((count * dtype_named(dtype).itemsize + 2 * MARGIN,), POISON, dtype=torch.uint8, device="cuda")
        for dtype, count in sizes
    ]
    outputs = [
        buffer[MARGIN:-MARGIN].view(dtype_named(dtype)) for buffer, (dtype, _) in zip(buffers, sizes, strict=True)
    ]
    stores = [x.new_empty((rows, width), dtype=dtype_named(store.dtype)) for store in row.program.stores]
    maxima = [x.new_empty(rows + 1, dtype=torch.float32)] * recipe.has_two_stages
    matrices = ((each, each.stride(0)) for each in (x, residual))
    inputs = [(weight,) if operand.rows == "none" else next(matrices) for operand in row.program.operands]
    inputs += [(scale,)] * any(leaf[0] == "input" for leaf in recipe.leaves())
    row_launcher(row, "sm_90")(inputs, [*stores, *outputs, *maxima], rows, 1, [0.0])
    assert all((buffer[:MARGIN] == POISON).all() and (buffer[-MARGIN:] == POISON).all() for buffer in buffers)
    return stores[0], outputs


def in_memory_order(tensor):
    return tensor.as_strided((tensor.numel(),), (1,))


def assert_quantizes_like(quantize, row, x, weight, scale):
    y, outputs = run(row, x, None, weight, scale)
    codes, *scales = quantize(y, scale)
    what = float(scale), weight[:3]
    assert_same_bits(outputs[0], codes.flatten(), what)
    for ours, theirs in zip(outputs[1:], scales, strict=True):
        assert_same_bits(ours, in_memory_order(theirs), what)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_bits_equal_eagers(name):
    """Rows of ones pass the weight through unchanged, and so its exact ties."""
    row = quant_spec(name, spec(1536, residual=None, h=None))
    x = rand(130, row.width, device="cuda")
    x[:2] = 1
    scales = [0.0123, 0.25, 1e-42, 1e-30, 1e30, 0.0, -0.3, torch.inf, torch.nan]
    takes_scale = any(leaf[0] == "input" for leaf in row.recipe.leaves())
    for scale in scales if takes_scale else scales[:1]:
        for weight in edge_weights(row.width, "cuda"):
            assert_quantizes_like(QUANTIZERS[name], row, x, weight, torch.tensor(scale, device="cuda"))


@pytest.mark.parametrize(("name", "case"), [(name, case) for case, (_, names) in QUANT_SPECS.items() for name in names])
def test_every_launch_config(name, case):
    row, scale = quant_spec(name, QUANT_SPECS[case][0]), torch.tensor(0.0123, device="cuda")
    for rows in 1, 3, 128, 2**19 // max(row.width, 1024) + 1:
        dtype = dtype_named(row.program.operands[0].dtype)
        x, residual = (rand(rows, row.width + 8, dtype=dtype, device="cuda")[:, : row.width] for _ in range(2))
        y, outputs = run(row, x, residual, rand(row.width, dtype=dtype, device="cuda"), scale)
        codes, scales = quant_reference.quantize(row.recipe, y, [scale])
        for ours, expected in zip(outputs, (codes, *scales), strict=True):
            assert_same_bits(ours, expected)
        if not row.program.norms:
            exact = evaluate(row.program, row.width, [x, residual], [0.0], torch.float64)[-1]
            assert error(y, exact) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("part", range(4))
def test_every_step_of_a_scale_gives_eagers_bits(part):
    steps = [cast(cast(step, "float32") if "float8" in step[1] else step, "float64") for step in every_step()][part::4]
    x, weight = rand(64, 1536, device="cuda"), torch.cat([each[:128] for each in edge_weights(1536, "cuda")[-12:]])
    static, scale = quant_spec("static", spec(1536, residual=None, h=None)), torch.ones((), device="cuda")
    for pair in zip(steps[::2], steps[1::2] + steps[:1], strict=False):
        row = with_recipe(static, replace(static.recipe, group=8, scales=tuple((step, "rows") for step in pair)))
        y, (_, *scales) = run(row, x, None, weight, scale)
        for step, ours, theirs in zip(pair, scales, quant_reference.quantize(row.recipe, y, [scale])[1], strict=True):
            assert_same_bits(ours, theirs, step)


def test_the_quick_division_is_exact():
    """In fp32, with quotients a few ulps from a tie, where an inexact one would take the other code."""
    recipe = replace(recipe_of("static"), precision="float32")
    row = spec(4096, torch.float32, residual=None, h=None, recipe=recipe)
    ties = (torch.arange(17, 32, 2, device="cuda") / 16).repeat(512)
    for scale in torch.rand(200, device="cuda").mul(60).sub(30).exp2():
        nudges = torch.randint(-2, 3, ties.shape, device="cuda", dtype=torch.int32)
        weight = ((ties * scale).view(torch.int32) + nudges).view(torch.float32)
        y, (codes,) = run(row, torch.ones(1, 4096, device="cuda"), None, weight, scale)
        assert torch.equal(y[0], weight)
        assert_same_bits(codes, QUANTIZERS["static"](weight, scale)[0])


def test_more_than_two_billion_codes():
    row, rows = quant_spec("nvfp4", spec(8192, residual=None, h=None)), 2**19 + 128
    x = torch.empty(rows, row.width, dtype=torch.bfloat16, device="cuda").normal_()
    scale = torch.tensor(0.0123, device="cuda")
    y, (codes, scales) = run(row, x, None, rand(row.width, device="cuda"), scale)
    for ours, expected in zip((codes, scales), QUANTIZERS["nvfp4"](y[-128:], scale), strict=True):
        assert_same_bits(ours[-expected.numel() :], expected.flatten())
    del x, y, codes, scales, ours
    torch.cuda.empty_cache()
