"""`Site.module` is a path of `named_modules()`, however the code reaches the module."""

import pytest
import torch
from helpers import interpreting_backend, trace
from torch import nn

import fused_norm


def modules_of(fn):
    return [site.module for site in trace(fn, torch.randn(8, 64)).sites]


@pytest.mark.parametrize("key", ["en-US", "a b", "it's", "0", "x[0]", "getattr", "_modules_", "日本語", "a@1"])
def test_any_key(key):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.by_key = nn.ModuleDict({key: nn.RMSNorm(64)})

        def forward(self, x):
            return self.by_key[key](x)

    assert modules_of(Model()) == [f"by_key.{key}"]


class Wrapper(nn.Module):
    """Hands on attributes as PEFT's models do, and reads its own `__dict__` as those of diffusers do."""

    def __init__(self, reach):
        super().__init__()
        self.base = nn.ModuleDict({"layers": nn.ModuleList([nn.Identity(), nn.RMSNorm(64, elementwise_affine=False)])})
        self.plain_list = [self.base.layers[1]]
        self.reach = reach

    def __getattr__(self, name):
        modules = self.__dict__["_modules"]
        return modules[name] if name in modules else getattr(modules["base"], name)

    @property
    def last(self):
        return self.base.layers[-1]

    def forward(self, x):
        return self.reach(self)(x)


@pytest.mark.parametrize(
    "reach",
    [
        pytest.param(lambda model: model.layers[1], id="__getattr__"),
        pytest.param(lambda model: model.last, id="property"),
        pytest.param(lambda model: model.plain_list[0], id="plain list"),
        pytest.param(lambda model: model.base.layers[1:][0], id="slice"),
        pytest.param(lambda model: list(model.base.layers.children())[-1], id="children"),
    ],
)
def test_any_way_to_the_module(reach):
    assert modules_of(Wrapper(reach)) == ["base.layers.1"]


@pytest.mark.parametrize("route", ["closure", "method", "part", "compiled part"])
def test_any_way_to_the_model(route):
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.RMSNorm(64)))
    if route == "compiled part":
        model[1] = torch.compile(model[1])
    fn = {"method": lambda x: model.forward(x), "part": lambda x: model[1](x)}.get(route, lambda x: model(x))
    assert modules_of(fn) == ["1.0"]


def test_a_module_outside_the_model_counts_as_its_caller():
    outsider = nn.Sequential(nn.RMSNorm(64))

    class Caller(nn.Module):
        def forward(self, x):
            return outsider(x)

    assert modules_of(nn.Sequential(Caller(), Caller())) == ["0", "1"]


def test_after_a_graph_break_in_an_inner_module():
    class Breaks(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(64)

        def forward(self, x):
            torch._dynamo.graph_break()
            return self.norm(x)

    model, x = nn.Sequential(nn.Identity(), Breaks()), torch.randn(8, 64)
    with fused_norm.record() as report:
        torch.compile(model, backend=interpreting_backend([]))(x)
    assert [site.module for site in (*report.sites, *fused_norm.explain(model, x).sites)] == ["1.norm"] * 2


def test_an_exported_graph():
    x = torch.randn(8, 64)
    exported = torch.export.export(nn.Sequential(nn.Identity(), nn.RMSNorm(64)), (x,)).module(check_guards=False)
    with fused_norm.record() as report:
        interpreting_backend([])(exported, [x])
    assert [site.module for site in report.sites] == ["1"]
