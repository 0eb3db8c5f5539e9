"""Quantizers as users write them, and torchao's. Each takes the values and a calibrated scale."""

import functools
from dataclasses import replace

import torch
import torch.nn.functional as F
from helpers import DEVICE, add_rms, rand, row_inputs, trace
from torchao.float8.float8_utils import amax_to_scale
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import Float8Tensor, Int8Tensor, PerBlock, PerRow, PerTensor

from fused_norm.ops.rows import rows as rows_op
from fused_norm.patterns.terms import cast
from fused_norm.program.ir import Program, Quantize
from fused_norm.program.recipe import AMAX, COMPARISONS, FLOATS, OPERATIONS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def fp8(scaled, dtype=E4M3):
    return scaled.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def amax(y):
    return y.abs().amax(-1, keepdim=True).float()


def per_token(y, _=None):
    scale = amax(y).clamp(min=1e-12) / 448
    return fp8(y.float() * scale.reciprocal()), scale


def per_group(y, _=None, group=128, power_of_two=False):
    groups = y.unflatten(-1, (-1, group))
    scale = amax(groups).clamp(min=1e-10) / 448
    scale = 2 ** scale.log2().ceil() if power_of_two else scale
    return fp8(groups / scale).flatten(-2), scale.squeeze(-1)


def transposed_scales(y, _):
    codes, scale = per_group(y.flatten(0, -2), group=64, power_of_two=True)
    return codes, scale.T.contiguous().T


def scales_copied_into_columns(y, _):
    codes, scale = per_group(y.flatten(0, -2))
    return codes, scale.new_empty(scale.shape[::-1]).T.copy_(scale)


def int8_per_token(y, _):
    scale = amax(y).clamp(min=1e-12) / 127
    return (y.float() / scale).round().clamp(-127, 127).to(torch.int8), scale


def int8_in_16_bits(y, _):
    scale = y.abs().max(-1, keepdim=True).values.clamp(min=1e-5) / 120
    return (y / scale).round().to(torch.int8), scale


def for_training(y, _):
    scale = amax_to_scale(y.abs().amax(-1, keepdim=True), E4M3, round_scales_to_power_of_2=True)
    return fp8(y.float() * scale), scale.reciprocal(), scale


def ao_fp8(y, _, **options):
    quantized = Float8Tensor.from_hp(y, **options)
    return quantized.qdata, quantized.scale


@torch.compiler.allow_in_graph  # as in a quantized model, where Dynamo does not look inside; from 2.16 it cannot
def ao_int8(y, _):
    quantized = Int8Tensor.from_hp(y, PerRow())
    return quantized.qdata, quantized.scale


def ao_mx(y, _, dtype=E4M3, mode=ScaleCalculationMode.FLOOR, swizzled=False):
    return to_mx(y.flatten(0, -2), dtype, 32, mode, swizzled)[::-1]


def ao_nvfp4(y, global_scale, swizzled=True):
    matrix = y.flatten(0, -2)
    scales, codes = nvfp4_quantize(matrix, 16, global_scale)
    return codes, to_blocked(scales.view(len(matrix), -1)) if swizzled else scales


def ao_nvfp4_dynamic(y, _):
    global_scale = per_tensor_amax_to_scale(y.abs().max())
    return *ao_nvfp4(y, global_scale), global_scale


def fp4_by_comparisons(y, _):
    groups = y.flatten(0, -2).unflatten(-1, (-1, 16))
    scale = (amax(groups) / 6).clamp(2**-9, 448).to(E4M3)
    scaled = (groups / scale.float()).flatten(1)
    size = scaled.abs()
    code = scaled.signbit().to(torch.uint8) * 8
    for index, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)):
        code = code + (size >= midpoint if index % 2 else size > midpoint).to(torch.uint8)
    rows, columns = scale.shape[:2]
    padded = F.pad(scale.squeeze(-1).view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3)
    return code[:, 0::2] + code[:, 1::2] * 16, tiles.flatten()


QUANTIZERS = {
    "static": lambda y, s: (fp8(y.float() / s),),
    "static e5m2 by the reciprocal": lambda y, s: (fp8(y.float() * (1 / s), E5M2),),
    "static, clamped at 240": lambda y, s: ((y.float() / s).clamp(-240, 240).to(E4M3),),
    "static by a number": lambda y, s: (fp8(y.float() / 0.03),),
    "static in 16 bits": lambda y, s: (fp8(y / s),),
    "unscaled": lambda y, s: (fp8(y),),
    "static int8, truncated": lambda y, s: ((y.float() / s).clamp(-128, 127).to(torch.int8),),
    "per token": per_token,
    "per 128": per_group,
    "per 64, powers of two, transposed": transposed_scales,
    "per 128, copied into columns": scales_copied_into_columns,
    "int8 per token": int8_per_token,
    "int8 in 16 bits": int8_in_16_bits,
    "torchao training": for_training,
    "torchao per row": functools.partial(ao_fp8, granularity=PerRow()),
    "torchao e5m2, bounded": functools.partial(ao_fp8, float8_dtype=E5M2, hp_value_lb=1e-12, hp_value_ub=3.3),
    "torchao per 128": functools.partial(ao_fp8, granularity=PerBlock([1, 128])),
    "torchao per tensor": functools.partial(ao_fp8, granularity=PerTensor()),
    "torchao int8": ao_int8,
    "mxfp8 floor": ao_mx,
    "mxfp8 e5m2 ceil": functools.partial(ao_mx, dtype=E5M2, mode=ScaleCalculationMode.CEIL),
    "mxfp8 rceil, swizzled": functools.partial(ao_mx, mode=ScaleCalculationMode.RCEIL, swizzled=True),
    "mxfp4": functools.partial(ao_mx, dtype=torch.float4_e2m1fn_x2),
    "nvfp4": ao_nvfp4,
    "nvfp4, linear, no global scale": lambda y, s: ao_nvfp4(y, None, swizzled=False),
    "nvfp4, dynamic global scale": ao_nvfp4_dynamic,
    "fp4 by comparisons": fp4_by_comparisons,
}


def after_add_norm(quantize):
    """Returns y too, so that a test can quantize the very same values in eager."""

    def fn(x, residual, weight, scale):
        y, h = add_rms(x, residual, weight)
        return y, h, *quantize(y, scale)

    return fn


def quant_inputs(*shape, device="cpu", **kwargs):
    return *row_inputs(*shape, device=device, **kwargs), torch.tensor(0.0123, device=device)


def recipes_in(graph):
    programs = (Program.from_text(node.kwargs["text"]) for node in graph.find_nodes(op="call_function", target=rows_op))
    return [program.recipe for program in programs if program.recipe]


@functools.cache
def recipe_of(name):
    inputs = quant_inputs(3, 256, device=DEVICE)
    (recipe,) = recipes_in(trace(after_add_norm(QUANTIZERS[name]), *inputs, force=True).graphs[0])
    return recipe


def quant_spec(name, row):
    """`row`, its first store quantized by a recipe that was read from a graph of bf16 rows of 256."""
    recipe = recipe_of(name)
    group = row.width if recipe.group == 256 else recipe.group
    return with_recipe(row, replace(recipe, group=group, precision=row.program.stores[0].dtype))


def with_recipe(row, recipe):
    return replace(row, program=replace(row.program, quantize=Quantize(row.program.stores[0].step, recipe)))


def every_step():
    """Each operation on each dtype that the kernel claims, on operands that vary with the amax."""
    bits = "view", "int32", AMAX
    signed = ("sub", "float32", AMAX, 1.7), ("mul", "float32", AMAX, 0.37)
    pairs = {dtype: [cast(each, dtype) for each in signed] for dtype in FLOATS}
    pairs["int32"] = (
        ("sub", "int32", bits, 0x3F800000),
        ("bitwise_and", "int32", ("bitwise_right_shift", "int32", bits, 16), 7),
    )
    pairs["uint8"] = cast(("bitwise_right_shift", "int32", bits, 19), "uint8"), cast(pairs["int32"][1], "uint8")
    pairs["bool"] = ("gt", "bool", AMAX, 1.5), ("lt", "bool", AMAX, 2.5)
    binary = {"add", "sub", "mul", "div", "maximum", "minimum", "clamp_min", "clamp_max", "logical_and", "logical_or"}
    for operation, dtypes in OPERATIONS.items():
        for dtype in dtypes:
            count = 2 if operation in {*binary, *COMPARISONS, "where"} or "bitwise" in operation else 1
            arguments = *pairs["bool"][: operation == "where"], *pairs[dtype][:count]
            yield operation, "bool" if operation in (*COMPARISONS, "isnan", "isinf") else dtype, *arguments
    for dtype in FLOATS:
        yield "div", dtype, pairs[dtype][0], 6.0
        yield cast(pairs[dtype][0], "float8_e4m3fn")
        yield cast(("clamp_max", dtype, pairs[dtype][1], 200.0), "uint8")
        yield from (cast(pairs[source][0], dtype) for source in pairs if source != dtype)


def edge_weights(width, device="cpu"):
    """Weights that give rows and groups of every magnitude: zeros of both signs, subnormals, ties, Inf and NaN."""

    def normal():
        return rand(width, dtype=torch.float32, device=device)

    each_run = 2.0 ** torch.linspace(-135, 122, width // 16, device=device).repeat_interleave(16)
    weights = [normal() * scale for scale in (1, 0, 1e-39, 1e-36, 1e-20, 1e-3, 1e20, 1e37, each_run, each_run.flip(0))]
    weights += [(normal() * 8).round() / 4, (normal() * 4).round().clamp(-7, 7) * 64]
    for special in torch.inf, -torch.inf, torch.nan:
        weights.append(normal())
        weights[-1][[5, width - 1]] = special
    return [weight.bfloat16() for weight in weights]


def assert_same_bits(ours, theirs, what=""):
    """NaNs count as equal whatever their sign and payload."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    bits = [each.flatten().view(torch.uint8).view(each.numel(), -1) for each in (ours, theirs)]
    differ = (bits[0] != bits[1]).any(1) & ~(ours.float().isnan() & theirs.float().isnan()).flatten()
    assert not differ.any(), (what, int(differ.sum()), *(each.flatten().float()[differ][:4] for each in (ours, theirs)))


def assert_kept(outputs, quantize, scale):
    """Of `after_add_norm(quantize)`."""
    y, _, *quantized = outputs
    for ours, theirs in zip(quantized, quantize(y, scale), strict=True):
        assert_same_bits(ours, theirs)
        assert ours.stride() == theirs.stride() or 1 in ours.shape
