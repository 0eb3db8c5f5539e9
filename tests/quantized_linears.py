"""Quantized linear layers in the spellings of torchao and gpt-fast, which run on a CPU too."""

import copy
import functools
from unittest import mock

import torch
import torch.nn.functional as F
from helpers import HAS_GPU, rand, rms

aten, E4M3 = torch.ops.aten, torch.float8_e4m3fn
_library = torch.library.Library("aten", "IMPL")


def _nibble_places(k):
    """For each nibble of the words of 8 columns: its column and its k, as the tensor cores' fragments have them."""
    place = torch.arange(8 * k)
    nibble, word, lane, tile = place % 8, place // 8 % 4, place // 32 % 32, place // 1024
    return lane // 4, 128 * tile + 32 * word + 8 * (nibble % 4) + 2 * (lane % 4) + nibble // 4


def packed_int4(codes):
    nibbles = codes.view(-1, 8, codes.shape[1])[:, *_nibble_places(codes.shape[1])].view(len(codes) // 8, -1, 32, 4, 8)
    return (nibbles.long() << torch.arange(0, 32, 4, device=codes.device)).sum(-1).int()


def _int4pack_mm(a, packed, group, scales):
    codes = torch.empty(len(packed), 8, a.shape[1])
    codes[:, *_nibble_places(a.shape[1])] = (packed[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1).float()
    scale, zero = scales.float().repeat_interleave(group, 0).unbind(-1)
    return (a.float() @ ((codes.flatten(0, 1).T - 8) * scale + zero).bfloat16().float()).bfloat16()


def _scaled_mm(a, b, a_scales, scales, bias=None, _=None, out_dtype=None, use_fast_accum=False, out=None):
    result = (a.float() @ b.float() * a_scales * scales + (0 if bias is None else bias)).to(out_dtype)
    return result if out is None else out.copy_(result)


_library.impl("_weight_int4pack_mm", _int4pack_mm, "CPU")
for name in ("_scaled_mm", "_scaled_mm.out") if torch.__version__ < "2.13" else ():  # which lack scales for each row
    _library.impl(name, _scaled_mm, "CPU")


@functools.cache
def blockwise_fp8_gemm():
    """torchao's op, or where that lacks Triton one of its name."""
    from torchao.kernel.blockwise_quantization import _get_triton_impls

    if HAS_GPU:  # it would time 48 tilings for each shape
        import triton

        with mock.patch("triton.autotune", lambda configs, key, tune=triton.autotune: tune(configs[:1], key)):
            _get_triton_impls()
    if not _get_triton_impls().available:

        @torch.library.custom_op("ao::blockwise_fp8_gemm", mutates_args=())
        def op(a: torch.Tensor, a_s: torch.Tensor, b: torch.Tensor, b_s: torch.Tensor, size: int = 128) -> torch.Tensor:
            weight = b.float() * b_s.repeat_interleave(size, 0).repeat_interleave(size, 1)
            return ((a.float().view(-1, size) * a_s).view(a.shape) @ weight.T).bfloat16()

        op.register_fake(lambda a, a_s, b, b_s, size=128: a.new_empty(a.shape[0], len(b), dtype=torch.bfloat16))
    return torch.ops.ao.blockwise_fp8_gemm


def encoded(x, scale, dtype=E4M3):
    scaled = x.float() / scale
    return (scaled.round().clamp(-128, 127) if dtype == torch.int8 else scaled.clamp(-448, 448)).to(dtype)


def scale_of(x, dims, largest=448):
    return (x.abs().amax(dims, keepdim=True) / largest).float()


class QuantizedLinear(torch.nn.Module):
    """`values` is the weight that its codes stand for."""

    def __init__(self, form, weight, bias=None):
        super().__init__()
        self.form, (n, k), self.bias = form, weight.shape, bias
        if form == "int4 weights":
            groups = F.pad(weight, (0, -k % 256)).float().view(n, -1, 64)
            scale, zero = (
                (groups.amax(-1) - groups.amin(-1)).clamp(min=1e-6).div(15).bfloat16(),
                groups.mean(-1).bfloat16(),
            )
            codes = ((groups - zero[..., None]) / scale[..., None] + 8).round().clamp(0, 15)
            values = ((codes - 8) * scale[..., None] + zero[..., None]).flatten(1)[:, :k]
            codes, scale = packed_int4(codes.flatten(1)), torch.stack([scale.T, zero.T], -1).contiguous()
        else:
            dtype, largest = (torch.int8, 127) if "int8" in form else (E4M3, 448)
            blocks = weight.view(n // 128, 128, -1, 128) if form == "fp8 blocks" else weight
            scale = scale_of(blocks, {"fp8 blocks": (1, 3), "fp8 per tensor": (0, 1)}.get(form, 1), largest)
            codes = encoded(blocks, scale, dtype)
            values, codes = (codes.float() * scale).view(n, k), codes.view(n, k)
            scale = scale.flatten(1).view(n // 128, -1) if form == "fp8 blocks" else scale
        self.values = values.double()
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)
        self.blockwise = blockwise_fp8_gemm() if form == "fp8 blocks" else None

    def forward(self, x):
        if x.dtype == torch.float64:
            return F.linear(x, self.values, None if self.bias is None else self.bias.double())
        return FORMS[self.form](self, x)

    def biased(self, y, x):
        y = y.reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


def _fp8(dims, is_fast, layer, x):
    scale = scale_of(x, dims or tuple(range(x.ndim)))
    operands = encoded(x, scale).reshape(-1, x.shape[-1]), layer.codes.T, scale.reshape(-1, 1), layer.scale.T
    y = torch._scaled_mm(*operands, bias=layer.bias, out_dtype=x.dtype, use_fast_accum=is_fast)
    return y.reshape(*x.shape[:-1], -1)


def _fp8_blocks(layer, x):
    scale = scale_of(x.unflatten(-1, (-1, 128)), -1).squeeze(-1)
    codes = encoded(x, scale.repeat_interleave(128, -1)).reshape(-1, x.shape[-1])
    return layer.biased(layer.blockwise(codes, scale.reshape(-1, 1), layer.codes, layer.scale), x)


def _int8(layer, x):
    scale = scale_of(x, -1, 127.5).clamp(min=1e-7)
    sums = torch._int_mm(encoded(x, scale, torch.int8).reshape(-1, x.shape[-1]), layer.codes.T)
    scaled = (sums * scale.reshape(-1, 1).expand(sums.shape)).to(x.dtype) * layer.scale.flatten()
    return layer.biased(scaled, x).to(x.dtype)


def _int4(layer, x):
    rows = F.pad(x.reshape(-1, x.shape[-1]), (0, -x.shape[-1] % 256))
    return layer.biased(aten._weight_int4pack_mm(rows, layer.codes, 64, layer.scale), x)


FORMS = {
    "fp8 per row": functools.partial(_fp8, -1, True),
    "fp8 per tensor": functools.partial(_fp8, None, False),
    "fp8 blocks": _fp8_blocks,
    "int8": _int8,
    "fp8 weights": lambda layer, x: F.linear(x, (layer.codes.float() * layer.scale).to(x.dtype), layer.bias),
    "int8 weights": lambda layer, x: layer.biased(F.linear(x, layer.codes.to(x.dtype)) * layer.scale.to(x.dtype).flatten(), x),
    "int4 weights": _int4,
}  # fmt: skip
WEIGHT_ONLY = [form for form in FORMS if "weights" in form]


def linear(form, k, n, bias=False, device="cpu"):
    return QuantizedLinear(form, rand(n, k, device=device) * k**-0.5, rand(n, device=device) if bias else None)


def quantized(model, form):
    """In place of its linears. Also returns the model in float64, on the weights that the codes stand for."""
    wide = copy.deepcopy(model).double()
    for name, old in list(model.named_modules()):
        if isinstance(old, torch.nn.Linear):
            model.set_submodule(name, new := QuantizedLinear(form, old.weight.data, old.bias))
            wide.get_submodule(name).weight.data = new.values
    return model, wide


def block(form, merged=False, device="cpu"):
    """Of x [M, 128], a residual [M, 256] and gamma."""
    layer = functools.partial(linear, form, device=device)
    out, down = layer(128, 256), layer(384, 256, bias=True)
    gates = [layer(256, 768, bias=True)] if merged else [layer(256, 384) for _ in range(2)]

    def run(x, residual, gamma):
        h = out(x) + residual
        y = rms(h, gamma)
        gate, up = gates[0](y).chunk(2, -1) if merged else (each(y) for each in gates)
        return h + down(F.silu(gate) * up)

    return run
