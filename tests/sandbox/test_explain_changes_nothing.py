"""Nothing that the user can reach differs after `explain`."""

import collections
import concurrent.futures
import contextvars
import ctypes
import dataclasses
import functools
import gc
import io
import itertools
import os
import queue
import random
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
from helpers import decoder, rand, rms, tokens
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

import fused_norm
from fused_norm.sandbox.bindings import Bindings


def explain_after(effect, graph_break=True):
    """Dynamo replays what it traces, and leaves the rest to Python."""
    effect = torch.compiler.disable(effect) if graph_break else effect

    def fn(x, w):
        effect()
        return rms(x, w)

    assert len(fused_norm.explain(fn, rand(8, 64), rand(64)).sites) == 1


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_training_step_is_not_taken(has_stepped):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.RMSNorm(32)), torch.randn(4, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    @torch.enable_grad()
    def step():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        schedule.step()

    def state():
        return repr((model.state_dict(), [p.grad for p in model.parameters()], optimizer.state_dict(), vars(schedule)))

    if has_stepped:
        step()
    before, versions = state(), [p._version for p in model.parameters()]
    assert fused_norm.explain(step).sites
    assert (state(), [p._version for p in model.parameters()]) == (before, versions)


@torch.enable_grad()
def test_a_backward_into_what_came_before_ends_the_report():
    norm, x = nn.RMSNorm(32), torch.ones(4, 32, requires_grad=True)
    with pytest.warns(UserWarning, match="the report stops"):
        assert fused_norm.explain(lambda h: norm(h).sum().backward(), 2 * x).sites
    assert x.grad is None


def test_cached_parametrizations():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), nn.RMSNorm(32))
    expected = model(x := torch.ones(4, 32))
    with nn.utils.parametrize.cached():
        assert fused_norm.explain(model, x).sites
        assert type(model[0].weight) is torch.Tensor and torch.equal(model(x), expected)


TABLES = {}
CALLS = 0


@functools.cache
def table(width):
    return torch.arange(width).cos()


@pytest.mark.parametrize("graph_break", [False, True], ids=["traced", "run"])
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_globals_memos_and_classes(graph_break):
    class Remembers:
        last = None
        seen = []  # noqa: RUF012

        @classmethod
        def note(cls, value, history=[]):  # noqa: B006
            cls.last = cls.gained = value
            cls.seen.append(value)
            history.append(value)

    def effect():
        global CALLS, GAINED
        CALLS += 1
        GAINED = TABLES["cos"] = table(64)
        Remembers.note(GAINED)

    explain_after(effect, graph_break)
    assert (CALLS, TABLES, "GAINED" in globals(), table.cache_info().currsize) == (0, {}, False, 0)
    assert (Remembers.last, Remembers.seen, Remembers.note.__defaults__) == (None, [], ([],))
    assert not hasattr(Remembers, "gained")


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


@dataclasses.dataclass(unsafe_hash=True)
class Hashed:
    count: int = 0


@dataclasses.dataclass(unsafe_hash=True, slots=True)
class HashedAndSlotted:
    count: int = 0


class Bare:
    pass


class SlottedResource(Slotted):
    __slots__ = ()

    def __del__(self):
        pass


class DictResource(dict):
    def __del__(self):
        pass


def assign(holder):
    holder.count = 1


def attributes(holder):
    return dict(vars(holder))


def remaining(iterator):
    return list(itertools.islice(iterator, 3))


def advanced(iterator):
    next(iterator)
    return iterator


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (list, lambda it: it.append(1), list),
        (set, lambda it: it.add(1), set),
        (lambda: collections.deque([0], 1), lambda it: it.append(1), list),
        (lambda: collections.defaultdict(list), lambda it: it[0].append(1), dict),
        (collections.Counter, lambda it: it.update("a"), dict),
        (lambda: collections.OrderedDict(a=1, b=2), lambda it: it.move_to_end("a"), list),
        (lambda: ([],), lambda it: it[0].append(1), repr),
        (lambda: [].append, lambda it: it(1), lambda it: it.__self__),
        (lambda: functools.partial(list.append, []), lambda it: it(1), lambda it: it.args),
        (lambda: types.MappingProxyType({0: []}), lambda it: it[0].append(1), dict),
        (lambda: {0: []}.values(), lambda it: next(iter(it)).append(1), list),
        (weakref.WeakKeyDictionary, lambda it: it.setdefault(Bare, 1), dict),
        (Slotted, assign, repr),
        (Hashed, assign, repr),
        (HashedAndSlotted, assign, repr),
        (SlottedResource, assign, repr),
        (lambda: DictResource(a=[]), lambda it: (it["a"].append(1), it.update(b=1)), dict),
        (lambda: numpy.array([[], None], object), lambda it: it[0].append(1), repr),
        (Bare, assign, attributes),
        (types.SimpleNamespace, assign, attributes),
        (threading.local, assign, attributes),
        (lambda: types.ModuleType("settings"), assign, attributes),
        (lambda: contextvars.ContextVar("count", default=0), lambda it: it.set(1), lambda it: it.get()),
        (lambda: contextvars.ContextVar("seen", default=[]), lambda it: it.get().append(1), lambda it: it.get()),  # noqa: B039
        (lambda: bytearray(1), lambda it: it.append(1), bytes),
        (io.StringIO, lambda it: it.write("a"), lambda it: it.getvalue()),
        (lambda: numpy.zeros(2), lambda it: it.fill(1), repr),
        (itertools.count, next, remaining),
        (lambda: advanced(iter([1, 2, 3])), next, remaining),
        (lambda: random.Random(0), lambda it: it.random(), lambda it: it.random()),
        (lambda: numpy.random.default_rng(0), lambda it: it.random(), lambda it: it.random()),
        (torch.Generator, lambda it: it.manual_seed(1), lambda it: it.initial_seed()),
        (lambda: torch.zeros(()), lambda it: it.add_(1), repr),
        (lambda: torch.zeros(2), lambda it: it.requires_grad_(), repr),
        (lambda: torch.zeros(2), assign, attributes),
        (nn.Identity, lambda it: it.eval().register_forward_hook(print), lambda it: repr(vars(it))),
    ],
)
def test_an_object_in_a_closure(make, change, read):
    held = make()
    explain_after(lambda: change(held))
    assert read(held) == read(make())


@pytest.mark.parametrize("base", [torch._C.FileCheck, ctypes.Structure], ids=["pybind11", "ctypes"])
def test_a_class_whose_metaclass_is_written_in_c(base):
    kind = type("Counted", (base,), {"calls": [], "_fields_": [("count", ctypes.c_int)]})

    def effect():
        kind.calls.append(1)
        kind.total = 1

    explain_after(effect)
    assert kind.calls == [] and not hasattr(kind, "total")


def test_a_class_that_cannot_be_assigned_to():
    """`str` stands for pyarrow's classes, which transformers reaches where both are installed."""
    (bindings := Bindings(lambda value: None)).add(str, ["maketrans"])
    bindings.apply()
    assert str.maketrans("a", "b") == {97: 98}
    bindings.undo()


def test_a_variable_of_the_enclosing_function():
    count = 0

    def effect():
        nonlocal count
        count += 1

    explain_after(effect, graph_break=False)
    assert count == 0


def test_the_state_of_the_process():
    def effect():
        random.random(), numpy.random.rand(), torch.manual_seed(1)
        torch.set_grad_enabled(True), torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        os.environ["FUSED_NORM_TEST"] = "1"
        torch.backends.cudnn.benchmark = True
        torch.autograd.set_detect_anomaly(True)

    def state():
        generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.initial_seed()
        settings = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
        switches = torch.backends.cudnn.benchmark, torch.is_anomaly_enabled()
        return generators, settings, switches, "FUSED_NORM_TEST" in os.environ

    before = state()
    explain_after(effect)
    assert state() == before


@pytest.mark.parametrize("graph_break", [False, True], ids=["traced", "run"])
def test_our_own_settings(graph_break):
    def effect():
        fused_norm.config.rope = False

    explain_after(effect, graph_break)
    assert fused_norm.config.rope


def test_the_closure_of_a_function_allowed_in_the_graph():
    seen = []

    @torch.compiler.allow_in_graph
    def note(x):
        seen.append(x)
        return x + 1

    assert fused_norm.explain(lambda x, w: rms(note(x), w), rand(8, 64), rand(64)).sites
    assert seen == []


def test_it_stops_before_it_would_signal_another_thread():
    event, future = threading.Event(), concurrent.futures.Future()
    for signal in (event.set, lambda: event.is_set() or future.set_result(1)):
        with pytest.warns(UserWarning, match="cannot be copied"):
            fused_norm.explain(signal)
    assert not event.is_set() and not future.done()


def test_a_global_hook():
    outputs = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: outputs.append(output)):
        assert fused_norm.explain(nn.RMSNorm(64), torch.randn(8, 64)).sites
    assert not outputs


@pytest.mark.parametrize("source", ["generator", "queue", "loader"])
def test_it_stops_with_a_warning_before_it_would_use_up_data(source):
    batches = [torch.full((8, 64), float(index)) for index in range(2)]
    if source == "queue":
        waiting = queue.Queue()
        waiting.put(batches[0])
        take = lambda: waiting.get(timeout=1)  # noqa: E731
    else:
        loader = torch.utils.data.DataLoader(batches, batch_size=None if source == "generator" else 1)
        take = functools.partial(next, (each for each in batches) if source == "generator" else iter(loader))

    def fn(x, w):
        return rms(x, w) + take()

    with pytest.warns(UserWarning, match="cannot be copied"):
        assert len(fused_norm.explain(fn, rand(8, 64), rand(64)).sites) == 1
    assert not take().any()


def test_a_progress_bar_runs_but_uses_up_nothing():
    tqdm, batches = pytest.importorskip("tqdm").tqdm, (index for index in range(2))
    explain_after(lambda: list(tqdm(range(2))))
    with pytest.warns(UserWarning, match="cannot be copied"):
        fused_norm.explain(torch.compiler.disable(lambda: list(tqdm(batches))))
    assert next(batches) == 0


def test_a_module_first_imported_by_the_model_is_real(tmp_path, monkeypatch):
    (tmp_path / "lazy_tables.py").write_text(
        f"import torch, {__name__} as tests\nONES = tests.TABLES['lazy'] = torch.ones(2)\nUSES = []"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def effect():
        import lazy_tables

        lazy_tables.USES.append(TABLES["lazy"])

    explain_after(effect)
    module = sys.modules.pop("lazy_tables")
    assert TABLES.pop("lazy") is module.ONES
    assert (type(module.ONES), module.USES, TABLES) == (torch.Tensor, [], {})


def test_a_tensor_that_only_c_code_holds_is_not_written():
    tensor = torch.zeros(())
    held = slice(tensor)
    explain_after(lambda: held.stop.add_(1))
    assert tensor.item() == 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_comes_through_and_changes_nothing(error):
    def effect():
        TABLES["cos"] = table(64)
        raise error("its own")

    tables = TABLES
    with pytest.raises(error, match="its own"):
        explain_after(effect)
    assert TABLES is tables and not tables


def test_dynamo_keeps_its_code_and_learns_no_shapes():
    def broken(x, w):
        y = rms(x, w)
        torch._dynamo.graph_break()
        return rms(y, w)

    compiled = torch.compile(broken, backend=(counter := CompileCounter()))
    compiled(rand(8, 64), rand(64))
    counted, names = repr(counters), set(globals())
    assert len(fused_norm.explain(broken, rand(16, 64), rand(64)).sites) == 2
    assert (repr(counters), set(globals())) == (counted, names)
    compiled(rand(8, 64), rand(64))
    assert counter.frame_count == 2

    torch._dynamo.reset()
    fused_norm.explain(broken, rand(16, 64), rand(64))
    inputs = []
    torch.compile(broken, backend=lambda gm, given: inputs.extend(given) or gm)(rand(8, 64), rand(64))
    assert {type(each) for each in inputs} == {torch.Tensor}


def test_code_that_compiles_as_it_runs_builds_nothing():
    def fn(x, w):
        torch._dynamo.graph_break()
        return run_compiled(x, w)

    @torch.compiler.disable
    def run_compiled(x, w):
        return torch.compile(rms, backend=lambda gm, inputs: pytest.fail("it was compiled"))(x, w)

    assert len(fused_norm.explain(fn, rand(8, 64), rand(64)).sites) == 1


def test_another_thread_goes_on_using_the_model():
    model, x, outputs = nn.RMSNorm(64), torch.randn(8, 64), []
    asked, answered = threading.Semaphore(0), threading.Event()
    thread = threading.Thread(target=lambda: (asked.acquire(), outputs.append(model(x)), answered.set()))
    thread.start()
    explain_after(lambda: (model(x), asked.release(), answered.wait()))
    thread.join()
    assert torch.equal(outputs[0], model(x))


def test_nothing_is_computed_or_changed():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.last = None

        def forward(self, x, w):
            self.calls += 1
            self.last = rms(x.expand(2**40, 64), w)  # far too large to compute
            return self.last

    model = Counting()
    assert len(fused_norm.explain(model, rand(64), rand(64)).sites) == 1
    assert (model.calls.item(), model.last) == (0, None)


@pytest.mark.parametrize("route", ["module", "method", "closure", "compiled", "compiled forward"])
def test_a_kv_cache_is_left_as_it_was(route):
    model, ids = decoder("llama", use_cache=True, num_hidden_layers=1), tokens(2, 8)
    with torch.enable_grad():
        kv = model(ids).past_key_values
    model.lock = threading.Lock()
    if route == "compiled forward":
        model.forward = torch.compile(model.forward)
    if route == "closure":
        report = fused_norm.explain(lambda ids: model(ids, past_key_values=kv), ids[:, :1])
    else:
        fn = {"method": model.forward, "compiled": torch.compile(model)}.get(route, model)
        report = fused_norm.explain(fn, ids[:, :1], past_key_values=kv)
    assert [site.fused for site in report.sites if site.kind == "rms_norm"] == [True] * 3
    assert (type(kv.layers[0].keys), kv.get_seq_length()) == (torch.Tensor, 8)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
def test_the_model_is_not_kept_alive(wrap):
    model = nn.RMSNorm(64)
    weight = weakref.ref(model.weight)
    fused_norm.explain(wrap(model), torch.randn(8, 64))
    del model
    gc.collect()
    assert weight() is None


def test_a_lazy_module_stays_uninitialised():
    model = nn.Sequential(nn.LazyLinear(64), nn.RMSNorm(64))
    assert len(fused_norm.explain(model, torch.randn(8, 3)).sites) == 1
    assert model[0].has_uninitialized_params()


@pytest.mark.filterwarnings("ignore:.*(prototype|deprecated)")
def test_what_has_no_fake_may_lie_about_unused():
    model = nn.RMSNorm(64)
    model.unused = (
        torch.nested.nested_tensor([torch.ones(2)]),
        torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
    )
    assert len(fused_norm.explain(model, torch.randn(8, 64)).sites) == 1
