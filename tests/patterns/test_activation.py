"""Which expressions count as an activation of a tensor, and where they end."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import rand, trace
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.activations import ACT2FN

from fused_norm.patterns.activation import activations_of
from fused_norm.patterns.nodes import CAST, ancestors, aten, inner_readers, is_tensor, readers, value

FUNCTIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
IN_TRANSFORMERS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"], "gelu_tanh"),
}


def tanh_gelu(x, slope=0.7978846, cubic=0.044715):
    return (torch.tanh((x**3 * cubic + x) * slope) + 1) * x / 2


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def inputs(dtype=torch.bfloat16):
    """x, over the range where the functions differ, and a factor."""
    return torch.linspace(-6, 6, 256).view(4, 64).to(dtype), rand(4, 64, dtype=dtype)


def graph_of(fn, *args, decompose=True):
    table = select_decomp_table() if decompose else {}
    return make_fx(fn, table, tracing_mode="fake")(*args or inputs()).graph


def placeholders(graph):
    return [node for node in graph.find_nodes(op="placeholder") if is_tensor(node)]


def in_float64(activation, x):
    """The matched nodes without their rounding, and the named function, on random data."""
    data = {leaf: 3 * torch.randn(4, 64, dtype=torch.float64) for leaf in (x, activation.factor) if leaf}

    def run(node):
        if node not in data:
            args = torch.fx.map_arg(node.args, run)
            data[node] = args[0] if node.target is CAST else node.target(*args, **node.kwargs)
        return data[node]

    return run(activation.output), FUNCTIONS[activation.name](data[x]) * data.get(activation.factor, 1)


def readings(graph, x=None):
    """Each reading as `name` or `name * factor`, once it has kept all its promises."""
    x = x or placeholders(graph)[0]
    before = str(graph)
    found = activations_of(x)
    assert str(graph) == before
    for each in found:
        assert value(each.output).shape == value(x).shape
        upstream = ancestors([each.output], stop=lambda node: node is x)
        assert each.nodes == {node for node in upstream if x in ancestors([node], stop=lambda _: False)}
        assert all(set(readers(node)) <= each.nodes for node in each.nodes - {each.output})
        assert set(inner_readers(x)) <= each.nodes
        torch.testing.assert_close(*in_float64(each, x), rtol=2e-6, atol=2e-6)
    return [f"{each.name} * factor" if each.factor else each.name for each in found]


class TestMatches:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
    @pytest.mark.parametrize("name", FUNCTIONS)
    def test_pytorchs_own(self, name, dtype):
        graph = graph_of(lambda x, up: FUNCTIONS[name](x), *inputs(dtype))
        assert readings(graph) == [name]
        assert activations_of(placeholders(graph)[0])[0].output is graph.output_node().args[0]

    @pytest.mark.parametrize(("key", "name"), IN_TRANSFORMERS.items())
    def test_transformers_after_inductors_passes(self, key, name):
        activation = ACT2FN[key]
        (graph,) = trace(lambda x, up: activation(x) * up, *inputs()).graphs
        assert readings(graph) == [f"{name} * factor", name]

    def test_silu_that_is_not_decomposed(self):
        graph = graph_of(lambda x, up: up * F.silu(x), decompose=False)
        assert graph.find_nodes(op="call_function", target=aten.silu.default)
        assert readings(graph) == ["silu * factor", "silu"]

    @cases(
        {
            "sigmoid last": (lambda x, up: x * x.sigmoid(), "silu"),
            "sigmoid first": (lambda x, up: x.sigmoid() * x, "silu"),
            "quotient": (lambda x, up: x / (1 + torch.exp(-x)), "silu"),
            "reciprocal": (lambda x, up: 1 / (torch.exp(-1 * x) + 1) * x, "silu"),
            "silu by tanh": (lambda x, up: x / 2 * (1 + torch.tanh(x / 2)), "silu"),
            "two casts of x": (lambda x, up: (x.float() * x.float().sigmoid()).half().bfloat16(), "silu"),
            "stays wide": (lambda x, up: F.silu(x.float()), "silu"),
            "other narrow type": (lambda x, up: F.silu(x.float()).half(), "silu"),
            "multiplied out": (lambda x, up: 0.5 * x + torch.erf(x * 0.7071068) * x * 0.5, "gelu"),
            "subtracted": (lambda x, up: x * (0.5 - torch.erf(x / 2**0.5) * -0.5), "gelu"),
            "seven digits": (lambda x, up: tanh_gelu(x), "gelu_tanh"),
            "gelu by sigmoid": (lambda x, up: x * torch.sigmoid(x * (1.5957691 + 0.07135482 * x**2)), "gelu_tanh"),
        }
    )
    def test_spellings(self, case):
        fn, name = case
        assert readings(graph_of(fn)) == [name]

    @cases(
        {
            "factor first": (lambda x, up: up * F.silu(x), ["silu * factor", "silu"]),
            "factor inside": (lambda x, up: (x * up) * x.sigmoid(), ["silu * factor"]),
            "factor on the gate": (lambda x, up: x * (up * x.sigmoid()), ["silu * factor"]),
            "factor over the divisor": (lambda x, up: up * x / (1 + torch.exp(-x)), ["silu * factor"]),
            "half last": (lambda x, up: up * (1 + torch.erf(x / 2**0.5)) * x * 0.5, ["gelu * factor"]),
            "in float32": (lambda x, up: (F.silu(x.float()) * up.float()).to(x.dtype), ["silu * factor", "silu"]),
            "wide product": (lambda x, up: F.silu(x) * up.float(), ["silu * factor", "silu"]),
            "widened late": (lambda x, up: (F.gelu(x).float() * up).to(x.dtype), ["gelu * factor", "gelu"]),
        }
    )
    def test_gated(self, case):
        fn, expected = case
        graph = graph_of(fn)
        x, up = placeholders(graph)
        assert readings(graph) == expected
        gated = activations_of(x)[0]
        assert (gated.factor, gated.output) == (up, graph.output_node().args[0])

    @pytest.mark.parametrize("dynamic", [False, True])
    @pytest.mark.parametrize("name", FUNCTIONS)
    def test_between_gemms(self, name, dynamic):
        def mlp(h, gate, up, down):
            return (FUNCTIONS[name](h @ gate) * (h @ up)) @ down

        args = rand(4, 16), rand(16, 64), rand(16, 64), rand(64, 16)
        (graph,) = trace(mlp, *args, dynamic=dynamic, next_gemm=False).graphs
        gate, up, down = graph.find_nodes(op="call_function", target=aten.mm.default)
        assert readings(graph, gate) == [f"{name} * factor", name]
        assert activations_of(gate)[0].factor is up
        assert readings(graph, up) == readings(graph, down) == []

    def test_size_queries_are_not_readers(self):
        graph = graph_of(lambda x, up: F.silu(x) * up)
        with graph.inserting_before(graph.output_node()):
            for node in list(filter(is_tensor, graph.nodes)):
                graph.call_function(aten.sym_size.int, (node, 0)).meta["val"] = 4
        assert readings(graph) == ["silu * factor", "silu"]


class TestNearMisses:
    @pytest.mark.parametrize("key", ["quick_gelu", "mish", "relu", "relu2", "hardswish", "laplace", "sigmoid", "tanh"])
    def test_other_activations(self, key):
        activation = ACT2FN[key]
        assert readings(graph_of(lambda x, up: activation(x) * up)) == []

    @cases(
        {
            "short slope": lambda x, up: tanh_gelu(x, slope=0.7979),
            "short cubic": lambda x, up: tanh_gelu(x, cubic=0.0447),
            "erf unscaled": lambda x, up: 0.5 * x * (1 + x.erf()),
            "no half": lambda x, up: x * (1 + torch.erf(x / 2**0.5)),
            "wrong sign": lambda x, up: x / (1 + x.exp()),
            "wrong offset": lambda x, up: x / (2 + torch.exp(-x)),
            "upside down": lambda x, up: (1 + torch.exp(-x)) / x,
            "alpha": lambda x, up: x / torch.add(torch.exp(-x), 1, alpha=2),
            "floor division": lambda x, up: torch.div(x, 1 + torch.exp(-x), rounding_mode="floor"),
            "division by zero": lambda x, up: x / 0 * x.sigmoid(),
            "gate of another tensor": lambda x, up: x * up.sigmoid(),
            "gate on another tensor": lambda x, up: up * x.sigmoid(),
            "factor in the gate": lambda x, up: x * torch.sigmoid(x * up),
            "two factors inside": lambda x, up: x * up * up.cos() * x.sigmoid(),
            "broadcast inside": lambda x, up: x * up[0] * x.sigmoid(),
            "scalar inside": lambda x, up: 2 * x * x.sigmoid(),
            "shifted input": lambda x, up: F.silu(x + 1),
            "float64": lambda x, up: F.silu(x.double()).to(x.dtype),
            "through integers": lambda x, up: x.int().to(x.dtype) * x.sigmoid(),
        }
    )
    @pytest.mark.parametrize("decompose", [False, True])
    def test_no_reading(self, case, decompose):
        assert readings(graph_of(case, decompose=decompose)) == []

    @cases(
        {
            "row factor": lambda x, up: F.silu(x) * up[0],
            "column factor": lambda x, up: F.silu(x) * up[:, :1],
            "larger factor": lambda x, up: F.silu(x) * torch.stack([up, up]),
            "mask": lambda x, up: F.silu(x) * (up > 0),
            "float64 factor": lambda x, up: (F.silu(x) * up.double()).to(x.dtype),
            "scalar": lambda x, up: F.silu(x) * 2,
            "scalar before the factor": lambda x, up: F.silu(x) * 2 * up,
            "sum": lambda x, up: F.silu(x) + up,
            "quotient": lambda x, up: F.silu(x) / up,
            "squared": lambda x, up: F.silu(x) ** 2,
            "factor from the output": lambda x, up: (y := F.silu(x)) * y.cos(),
            "output read twice": lambda x, up: ((y := F.silu(x)) * up, y),
        }
    )
    def test_only_the_ungated_part(self, case):
        assert readings(graph_of(case)) == ["silu"]

    def test_alpha_by_position(self):
        graph = graph_of(lambda x, up: x / aten.add.Scalar(torch.exp(-x), 1, 2), decompose=False)
        assert readings(graph) == []

    def test_a_clamp_only_reads_the_output(self):
        clamped = ACT2FN["gelu_10"]
        assert readings(graph_of(lambda x, up: clamped(x) * up)) == ["gelu"]

    @cases(
        {
            "x read before": lambda x, up: (x.sum(), F.silu(x)),
            "x read after": lambda x, up: F.silu(x) + x,
            "x viewed": lambda x, up: (F.silu(x), x.t()),
            "x as the factor": lambda x, up: F.silu(x) * x,
            "factor from x": lambda x, up: F.silu(x) * x.cos(),
            "two activations": lambda x, up: (F.silu(x), F.gelu(x)),
            "gate returned": lambda x, up: (x * (gate := x.sigmoid()), gate),
            "cast returned": lambda x, up: (F.silu(wide := x.float()).to(x.dtype), wide),
            "partial product returned": lambda x, up: ((product := x * up) * x.sigmoid(), product),
        }
    )
    def test_escapes(self, case):
        assert readings(graph_of(case)) == []

    def test_returning_x_is_no_escape(self):
        assert readings(graph_of(lambda x, up: (F.silu(x), x))) == ["silu"]

    def test_a_reading_ends_at_a_wide_result_that_is_returned(self):
        graph = graph_of(lambda x, up: ((wide := F.silu(x.float())).to(x.dtype), wide))
        assert readings(graph) == ["silu"]
        assert activations_of(placeholders(graph)[0])[0].output is graph.output_node().args[0][1]

    def test_float64_inputs(self):
        assert readings(graph_of(lambda x, up: F.silu(x), *inputs(torch.float64))) == []

    def test_broadcast_factor_with_dynamic_shapes(self):
        (graph,) = trace(lambda x, up: F.silu(x) * up, rand(4, 64), rand(1, 64), dynamic=True).graphs
        assert readings(graph) == ["silu"]

    @cases({"long": lambda x: -x, "of high degree": lambda x: (x + 1) ** 3})
    def test_the_walk_is_bounded(self, case):
        def chain(x, up):
            for _ in range(40):
                x = case(x)
            return F.silu(x)

        assert readings(graph_of(chain)) == []
