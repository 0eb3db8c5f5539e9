"""Whatever does not use our backend or our flag behaves and caches as it did without the import."""

import functools
import importlib.util
import pickle

import pytest
import torch
from helpers import run_python
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

import fused_norm


def test_stock_keeps_its_cache_and_its_settings_and_ours_shares_no_entry(tmp_path):
    code = """
        import logging, os, threading, warnings, torch, torch._inductor.compile_fx
        from torch._dynamo.utils import counters
        from torch._inductor import config

        def hits(**options):
            torch._dynamo.reset()
            before = counters["inductor"]["fxgraph_cache_hit"]
            torch.compile(lambda a: a @ a, **options)(torch.ones(4, 4))
            return counters["inductor"]["fxgraph_cache_hit"] > before

        def state():
            modules = config, torch._dynamo.config, torch._functorch.config
            saved = [(each.save_config_portable(ignore_private_configs=False), each.codegen_config()) for each in modules]
            process = dict(os.environ), warnings.filters[:], logging.root.handlers[:], threading.active_count()
            return saved, config.get_hash(), process, torch.get_rng_state().tolist()

        assert not hits()
        before = state()
        import fused_norm
        assert state() == before
        fused_norm.config.force = True
        assert hits() and hits(options={"fused_norm": False})
        assert not hits(backend="fused_norm") and hits(options={"fused_norm": True})
        assert hits()
    """
    run_python(code, TORCHINDUCTOR_CACHE_DIR=tmp_path)


def test_a_repro_script_needs_no_import_of_ours():
    with inductor_config.patch(fused_norm=True):
        assert "fused_norm" not in inductor_config.codegen_config()
        assert "fused_norm" not in pickle.loads(inductor_config.save_config())


class CompileableContextVar:
    __module__ = "kernels.layer.layer"

    def __init__(self):
        self.value = None


scope = CompileableContextVar()


def sets_a_scope_in_a_checkpoint(x):
    def layer(x):
        scope.value = {"attention": layer}
        y = x @ x
        scope.value = None
        return y

    return checkpoint(layer, x, use_reentrant=False)


def asks_for_a_package(x):
    assert importlib.util.find_spec("torch") is not None and importlib.util.find_spec("no_such_package") is None
    return x @ x


def traces_whole(fn, **options):
    torch._dynamo.reset()
    try:
        torch.compile(fn, fullgraph=True, **options)(torch.ones(4, 4))
    except torch._dynamo.exc.TorchDynamoException as error:
        assert "side effect" in str(error).lower() or "find_spec" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    "fn",
    [
        sets_a_scope_in_a_checkpoint,
        pytest.param(asks_for_a_package, marks=pytest.mark.skipif(torch.__version__ >= "2.13", reason="Dynamo can")),
    ],
)
@pytest.mark.parametrize(
    ("flag", "options", "is_ours"),
    [
        (False, dict(backend="fused_norm"), True),
        (False, dict(backend=fused_norm.fused_norm_backend, mode="reduce-overhead"), True),
        (False, dict(backend=functools.partial(fused_norm.fused_norm_backend, options={"dce": True})), True),
        (False, dict(backend=DDPOptimizer(2**20, fused_norm.fused_norm_backend).compile_fn), True),
        (False, dict(options={"fused_norm": True}), True),
        (True, dict(), True),
        (False, dict(), False),
        (False, dict(backend="fused_norm", options={"fused_norm": False}), False),
        (True, dict(options={"fused_norm": False}), False),
        (True, dict(backend="aot_eager"), False),
    ],
)
def test_dynamo_is_spared_a_graph_break_only_in_our_compiles(fn, flag, options, is_ours):
    with inductor_config.patch(fused_norm=flag):
        assert traces_whole(fn, **options) == is_ours


@pytest.mark.parametrize("fn", [sets_a_scope_in_a_checkpoint, asks_for_a_package])
def test_explain_traces_as_our_compiles_do(fn):
    breaks = torch._dynamo.utils.counters["graph_break"]
    breaks.clear()
    fused_norm.explain(fn, torch.ones(4, 4))
    assert not breaks
