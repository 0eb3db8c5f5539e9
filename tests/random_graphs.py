"""Writes a random function of norms and near misses as source, so that a failure prints its own reproduction."""

import math
import random
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from helpers import centered

from fused_norm.program.pointwise import POINTWISE

# Of the table's ops that are not `torch.<name>`.
OTHER_NAMES = {
    "silu": "F.silu",
    "gelu": "F.gelu",
    "gelu_tanh": "partial(F.gelu, approximate='tanh')",
    "fma": "(lambda a, b, c: a * b - 0.5 * c)",
    "gt": "(lambda a, b: torch.where(a > b, a, b))",
    "lt": "(lambda a, b: (a < b) * (a - b))",
    "where": "(lambda a, b, c: torch.where(a[..., :1] > 0, b, c))",
    "silu_backward": "torch.ops.aten.silu_backward",
    "gelu_backward": "(lambda a, b: torch.ops.aten.gelu_backward(a, b.expand_as(a).contiguous()))",  # for oneDNN
    "gelu_tanh_backward": "partial(torch.ops.aten.gelu_backward, approximate='tanh')",
}
# Each is a statistic, or none, and the norm without its weight. `x` stands for the input and `n` for its width.
RMS_NORMS = [
    ("rsqrt({x}.pow(2).mean(-1, keepdim=True) + {eps})", "{x} * {s}"),
    ("({eps} + ({x} * {x}).mean(-1, True)) ** -0.5", "{s} * {x}"),
    ("({x}.square().sum(-1, keepdim=True) / {x}.shape[-1] + {eps}).sqrt()", "{x} / {s}"),
    ("1 / ({x}.pow(2).mean(-1) + {eps}).sqrt().unsqueeze(-1)", "{x} * {s}"),
    ("rsqrt({x}.pow(2).sum(-1, keepdim=True) + {n} * 0.3)", "{x} * {s} * {n} ** 0.5"),
    ("rsqrt({x}.pow(2).mean(-1, keepdim=True).clamp(min=1.5))", "{x} * {s}"),
    ("rsqrt(wide({x}).pow(2).mean(-1, keepdim=True) + {eps})", "{x} * {s}.to({x}.dtype)"),
    ("{x}.norm(dim=-1, keepdim=True) * {n} ** -0.5", "{x} / {s}"),
    (None, "F.normalize({x}, dim=-1) * {n} ** 0.5"),
    (None, "F.rms_norm({x}, ({n},), eps={eps})"),
]
LAYER_NORMS = [
    ("rsqrt(centered({x}).pow(2).mean(-1, keepdim=True) + {eps})", "centered({x}) * {s}"),
    ("({x}.var(-1, keepdim=True, correction=0) + {eps}).sqrt()", "centered({x}) / {s}"),
    ("rsqrt({x}.square().mean(-1, True) - {x}.mean(-1, True).square() + {eps})", "centered({x}) * {s}"),
    (None, "F.layer_norm({x}, ({n},), eps={eps})"),
]
NEAR_MISSES = [
    ("rsqrt({x}.pow(2).mean(-2, keepdim=True) + 0.3)", "{x} * {s}"),
    ("rsqrt({x}.pow(4).mean(-1, keepdim=True) + {eps})", "{x} * {s}"),
    ("rsqrt({x}.abs().mean(-1, keepdim=True) + {eps})", "{x} * {s}"),
    ("rsqrt({x}.pow(2).sum(-1, keepdim=True) / ({n} + 1) + {eps})", "{x} * {s}"),
    ("rsqrt({x}.var(-1, keepdim=True) + {eps})", "centered({x}) * {s}"),
    ("{x}.pow(2).mean(-1, keepdim=True).sqrt() + 0.3", "{x} / {s}"),
    ("rsqrt({x}.var(-1, keepdim=True, correction=0) + {eps})", "{x} * {s}"),
    ("rsqrt({x}.pow(2).mean(-1, keepdim=True) + {eps})", "centered({x}) * {s}"),
    ("rsqrt({x}[..., : {n} // 2].pow(2).mean(-1, keepdim=True) + {eps})", "{x} * {s}"),
    ("rsqrt({x}.pow(2).mean(-1, keepdim=True) + {eps})", "{x}.tanh() * {s}"),
    ("rsqrt({x}.pow(2).mean(-1, keepdim=True) + {eps})", "{x} / {s}"),
    ("({x}.pow(2).mean(-1, keepdim=True) + {eps}).sqrt()", "{x} * {s}"),
    ("rsqrt({x}.pow(2).mean(-1, keepdim=True).clamp(0.5, 0.9))", "{x} * {s}"),
]
SPELLINGS = {"rms_norm": RMS_NORMS, "layer_norm": LAYER_NORMS, "near_miss": NEAR_MISSES}
ADDS = "{} + {}", "{1} + {0}", "{} - {}", "{1} - {0}", "{} * 0.22 + {}", "{} / 3 + {}", "torch.add({}, {}, alpha=0.5)"
ACTIVATIONS = "F.silu({0})", "F.gelu({0})", "F.gelu({0}, approximate='tanh')", "{0} * {0}.sigmoid()", "{0}.tanh()"
READERS = "{}", "{}.flatten()", "{}.cos()", "{}[..., :16]", "wide({})", "{}.flip(-1)"
ROTATIONS = (
    "{y} * {cos} + torch.cat([-{y}[..., {half}:], {y}[..., :{half}]], -1) * {sin}",
    "{y} * {cos} + torch.stack([-{y}[..., 1::2], {y}[..., ::2]], -1).flatten(-2) * {sin}",
    "{y} * {cos} + torch.cat([{y}[..., {half}:], -{y}[..., :{half}]], -1) * {sin}",
    "{y} * {cos} - torch.cat([{y}[..., 8:], {y}[..., :8]], -1) * {sin}",
)
DTYPES = torch.bfloat16, torch.bfloat16, torch.float16, torch.float32
ROWS = 1, 2, 7, 16, 63, 64, 65, 130, 300
WIDTHS = 64, 128, 128, 256, 256, 576, 96, 200, 63
ROW_LAYOUTS = "dense", "dense", "dense", "dense", "sliced", "misaligned", "permuted", "by columns"


def wide(x):
    """`x.float()`, but the float64 run stays exact."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass(frozen=True)
class Input:
    shape: tuple  # None stands for the number of rows
    dtype: torch.dtype
    layout: str = "dense"
    scale: float = 1.0
    mean: float = 0.0

    def draw(self, rows, device):
        shape = [rows if size is None else size for size in self.shape]
        values = (torch.randn(shape) * self.scale + self.mean).to(device, self.dtype)
        if self.layout in ("sliced", "misaligned"):
            start = 8 if self.layout == "sliced" else 1
            return values.new_full((*shape[:-1], shape[-1] + 24), torch.nan).narrow(-1, start, shape[-1]).copy_(values)
        if self.layout == "by columns":
            return values.mT.contiguous().mT
        if self.layout == "permuted" and len(shape) > 2:
            return values.transpose(0, 1).contiguous().transpose(0, 1)
        return values


class RandomGraph:
    """`kinds` lists the norms and near misses that it wrote."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.dtype, self.width = self.pick(DTYPES), self.pick(WIDTHS)
        self.leading = self.pick([(None,), (None,), (1, None), (1, None), (2, None), (None, 1), (2, 1, None)])
        self.dynamic, self.force = self.chance(0.3), self.chance(0.65)
        self.row_counts = [self.pick(ROWS) for _ in range(3 if self.dynamic else 1)]
        self.inputs, self.lines, self.outputs, self.kinds = {}, [], [], []
        self.slices_rows = False

        stream = self._rows()
        for _ in range(self.pick([1, 1, 2])):
            stream = self.pick([self._pre_norm] * 4 + [self._branch_norm, self._gated_norm, self._heads])(stream)
        self.outputs.append(stream)
        body = [*self.lines, f"return {', '.join(dict.fromkeys(self.outputs))},"]
        self.source = "\n    ".join([f"def graph({', '.join(self.inputs)}, eps):", *body])
        names = {"torch": torch, "F": F, "rsqrt": torch.rsqrt, "wide": wide, "centered": centered, "__name__": __name__}
        names["partial"] = partial
        exec(self.source, names)
        self.function = names["graph"]

    def __str__(self):
        settings = f"rows={self.row_counts}, dynamic={self.dynamic}, force={self.force}"
        return "\n".join([settings, *(f"{name}: {each}" for name, each in self.inputs.items()), self.source])

    def draw(self, rows, device):
        return *(each.draw(rows, device) for each in self.inputs.values()), 0.25

    def rows_in_all(self, rows):
        return math.prod(size or rows for size in self.leading)

    @property
    def has_plain_rows(self):
        """Whether every norm reads evenly spaced rows, which no guard declines."""
        inputs = [each for each in self.inputs.values() if None in each.shape]
        return not self.slices_rows and all(each.layout in ("dense", "sliced", "misaligned") for each in inputs)

    def chance(self, probability):
        return self.random.random() < probability

    def _input(self, prefix, *args, **kwargs):
        self.inputs[name := f"{prefix}{len(self.inputs)}"] = Input(*args, **kwargs)
        return name

    def _rows(self, width=None, dtype=None):
        shape = *self.leading, width or self.width
        return self._input("x", shape, dtype or self.dtype, self.pick(ROW_LAYOUTS), mean=self.pick([0.0, 0.5]))

    def _vector(self, width, dtype=None):
        layout = "misaligned" if self.chance(0.05) else "dense"
        return self._input("v", (width,), dtype or self.dtype, layout, scale=0.5, mean=0.5)

    def _let(self, expression):
        self.lines.append(f"t{len(self.lines)} = {expression}")
        return f"t{len(self.lines) - 1}"

    def _maybe_read(self, name, probability=0.12):
        if self.chance(probability):
            self.outputs.append(self.pick(READERS).format(name))
        return name

    def _linear(self, x, width, depth):
        layout = self.pick(["dense"] * 6 + ["by columns", "by columns", "sliced", "misaligned"])
        weight = self._input("w", (width, depth), self.dtype, layout, scale=depth**-0.5)
        bias = self._vector(width) if self.chance(0.25) else None
        return self._maybe_read(self._let(f"F.linear({x}.to({weight}.dtype), {weight}, {bias})"), 0.06)

    def _activation(self, x):
        return self.pick(ACTIVATIONS).format(x)

    def _branch(self):
        depth = self.pick([64, 192, 72])
        return self._linear(self._rows(depth), self.width, depth) if self.chance(0.6) else self._rows()

    def _add(self, branch, stream):
        if self.chance(0.1):
            stream = self._let(f"wide({stream})")
        if self.chance(0.05):
            branch = self._let(f"{branch}[..., :1, :]")
        return self._let(self.pick(ADDS).format(self._maybe_pointwise(branch, self.width), stream))

    def _maybe_pointwise(self, x, width):
        """A step from the table of ops, on x or on an operand that is broadcast against it in some way."""
        if not self.chance(0.25):
            return x
        shape = [size if self.chance(0.6) else 1 for size in (*self.leading, width)]
        other = f"({self._input('b', tuple(shape[self.random.randrange(len(shape)) :]), self.dtype)}.abs() + 1)"
        name = self.pick(list(POINTWISE))
        function = OTHER_NAMES.get(name)
        step = f"{function or f'torch.{name}'}({f'{x}, ' * (POINTWISE[name].arity - 1)}{other})"
        return self._maybe_read(self._let(f"{x} * {step}.clamp(-2, 2)"))

    def _norm(self, x, width, kind=None, affine=True):
        kind = kind or self.pick(["rms_norm"] * 5 + ["layer_norm", "layer_norm", "near_miss", "near_miss"])
        self.kinds.append(kind)
        statistic, product = self.pick(SPELLINGS[kind])
        fields = {"x": self._let(f"wide({x})") if self.chance(0.7) else x, "n": width}
        fields["eps"] = self.pick(["1e-6", "0.3", "eps"])
        fields["s"] = statistic and self._let(statistic.format(**fields))
        y = self._let(product.format(**fields))
        if statistic and self.chance(0.08):
            self.outputs.append(f"({x}.cos() * {fields['s']}).to({x}.dtype)")
        if self.chance(0.5):
            y = self._let(f"{y}.to({x}.dtype)")
        if affine and self.chance(0.85):
            weight = self._vector(width, torch.float32 if self.chance(0.15) else None)
            y = self._let(self.pick(["{} * {}", "{1} * {0}", "{} * (1 + wide({}))"]).format(y, weight))
            if self.chance(0.6 if kind == "layer_norm" else 0.1):
                y = self._let(f"{y} + {self._vector(width)}")
        return self._maybe_read(self._let(f"{y}.to({x}.dtype)") if self.chance(0.85) else y)

    def _projections(self, y):
        """What reads a norm. Returns a tensor of the stream's width."""
        form, hidden = self.pick(["none", "none", "one", "several", "activation", "gated", "merged"]), 192
        if form == "none":
            return y
        if form == "several":
            self.outputs += [self._linear(y, width, self.width) for width in self.pick([[64], [64, 64], [72, 64, 128]])]
        if form in ("one", "several"):
            return self._linear(y, self.width, self.width)
        first = self._linear(y, 2 * hidden if form == "merged" else hidden, self.width)
        if form == "merged":
            inner = f"{self._activation(self._let(f'{first}[..., :{hidden}]'))} * {first}[..., {hidden}:]"
        else:
            inner = self._activation(first) + (f" * {self._linear(y, hidden, self.width)}" if form == "gated" else "")
        return self._linear(self._let(inner), self.width, hidden)

    def _pre_norm(self, stream):
        form = self.pick(["add", "add", "add", "sandwich", "alone", "product"])
        if form == "product":
            stream = self._linear(stream, self.width, self.width)
        elif form != "alone":
            branch = self._norm(self._branch(), self.width) if form == "sandwich" else self._branch()
            stream = self._add(branch, stream)
        self._maybe_read(stream, 0.5 if form != "alone" else 0)
        out = self._projections(self._maybe_pointwise(self._norm(stream, self.width), self.width))
        return self._let(f"{out} + {stream}") if self.chance(0.3) else out

    def _branch_norm(self, stream):
        return self._add(self._norm(self._branch(), self.width), stream)

    def _gated_norm(self, x):
        groups = self.pick([1, 1, 2, 4]) if self.width % 8 == 0 else 1
        gate, place = self._activation(self._rows()), self.pick(["before", "after", "nowhere"])
        if place == "before":
            x = self._let(f"{x} * ({gate})")
        if groups > 1:
            self.slices_rows = True
            y = self._norm(self._let(f"{x}.unflatten(-1, ({groups}, -1))"), self.width // groups, affine=False)
            y = self._let(f"{y}.flatten(-2) * {self._vector(self.width)}")
        else:
            y = self._norm(x, self.width)
        return self._let(f"{y} * ({gate})") if place == "after" else y

    def _heads(self, stream):
        """Queries and keys from one projection: a norm of each head, then RoPE or something like it."""
        head, rotation = self.pick([32, 64, 128]), self.pick(ROTATIONS[:2] * 2 + ROTATIONS[2:])
        heads = self._let(f"{self._linear(stream, 4 * head, self.width)}.unflatten(-1, (4, {head}))")
        tables = (*self.leading[-1:], 1, head) if self.chance(0.5) else (*self.leading, 1, head)
        cos, sin = (self._input("table", tables, self.dtype) for _ in range(2))
        self.slices_rows = True
        order = self.pick(["", ".transpose(-2, -3)"])
        for part in (":2", "2:3"):
            y = self._norm(self._let(f"{heads}[..., {part}, :]"), head, None if self.chance(0.2) else "rms_norm")
            fields = {"y": self._let(y + order), "cos": cos + order, "sin": sin + order, "half": head // 2}
            self.outputs.append(self._let(rotation.format(**fields)))
        return self._let(f"{stream}.tanh()")
