"""Where PyTorch lacks a private name of ours, every way in gives stock PyTorch and one warning."""

import contextlib
import importlib.util
import logging
import pkgutil
import textwrap

import pytest
import torch
from helpers import DEVICE, add_rms, assert_contract, in_float64, row_inputs, run_python, start_python

import fused_norm
from fused_norm import compat, dotted_names, support

# Each way in is the first in a process of its own, forked to spare the import of PyTorch.
EVERY_WAY_IN = """
    import gc, logging.handlers, os, sys, traceback, torch, torch._inductor.compile_fx
    from torch._inductor.utils import run_and_get_code

    x, w = torch.randn(16, 16), torch.randn(16)
    expected = torch.nn.functional.rms_norm(x, [16], w, 1e-6)

    def compiled(**options):
        torch._dynamo.reset()
        y, (code,) = run_and_get_code(torch.compile(lambda a: a @ a, **options), x)
        assert torch.allclose(y, x @ x) and "extern_kernels.mm" in code

    def flag():
        with torch._inductor.config.patch(fused_norm=True):
            compiled()

    def callable_ops():
        torch.testing.assert_close(fused_norm.rms_norm(x, w, 1e-6), expected)
        torch.testing.assert_close(fused_norm.fused_add_rms_norm(x / 2, x / 2, w, 1e-6), (expected, x))
        scaled, _, rstd = fused_norm.gemm_rms(x, torch.eye(16), None, w, 1e-6)
        torch.testing.assert_close(scaled * rstd[:, None], expected)

    def quantizer():
        assert fused_norm.fused_add_rms_norm_quant(x.half(), x.half(), w.half())[1].equal(2 * x.half())

    def explain():
        assert not fused_norm.explain(torch.nn.RMSNorm(16), x).sites

    def backend():
        compiled(backend="fused_norm", mode="reduce-overhead")

    def option():
        compiled(options=dict(fused_norm=True))
        compiled(backend="fused_norm", options=dict(dce=True))

    def override():
        fused_norm.override_aten().remove()

    def in_a_fork(fn, *args):
        if os.fork() == 0:
            try:
                fn(*args)
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.wait()

    def first(way_in, warned):
        with fused_norm.config.patch(emulate="sm_90"):
            way_in(), way_in()
        (warning,) = warned.buffer
        print(warning.getMessage(), flush=True)

    def every_way_after(removal):
        global fused_norm
        exec(removal, globals())
        logging.getLogger("fused_norm").addHandler(warned := logging.handlers.BufferingHandler(100))
        import fused_norm
        compiled()
        assert not warned.buffer
        for way_in in backend, option, flag, callable_ops, quantizer, explain, override:
            in_a_fork(first, way_in, warned)

    compiled()
    gc.freeze()
    for removal in {removals}:
        in_a_fork(every_way_after, removal)
"""

# These import no private name, and are what the fallback itself runs on.
FALLIBLE = [each.name for each in pkgutil.iter_modules(compat.__path__) if each.name not in ("flag", "stock")]
EVERY_MODULE_FAILS = f"""
    class Failing:
        def find_spec(name, path, target=None):
            if name.removeprefix("fused_norm.compat.") in {FALLIBLE} and name not in failed:
                failed.add(name)
                raise ImportError("cannot import name 'Gone'")
    failed = set()
    sys.meta_path.insert(0, Failing)
"""
REMOVALS = {
    "MockFXGraphCacheOutput": "del torch._inductor.output_code.MockFXGraphCacheOutput",  # imported
    "enter_freezing": "del torch._inductor.freezing_utils.enter_freezing",  # looked up later
    "Gone": textwrap.dedent(EVERY_MODULE_FAILS),
}


def test_every_way_in():
    code = EVERY_WAY_IN.format(removals=list(REMOVALS.values()))
    stdout, stderr = run_python(code, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1, TORCHINDUCTOR_COMPILE_THREADS=1)
    warnings = stdout.splitlines()
    named = [name for each in warnings for name in REMOVALS if name in each]
    assert named == [name for name in REMOVALS for _ in range(7)], stderr
    assert all(torch.__version__ in each and "stock PyTorch runs" in each for each in warnings)


@pytest.mark.slow
def test_the_command_line_names_the_cause_in_one_line():
    process = start_python("""
        import torch._inductor.compile_fx, _fused_norm_script
        del torch._inductor.output_code.MockFXGraphCacheOutput
        _fused_norm_script.main()
    """)
    _, message = process.communicate()
    assert process.returncode == 1 and "MockFXGraphCacheOutput" in message.splitlines()[-1]
    assert "Traceback" not in message


@pytest.mark.plants_a_bug
@fused_norm.config.patch(emulate="sm_90")
@torch._inductor.config.patch(fx_graph_cache=False)
def test_an_attribute_that_is_missed_only_while_compiling(monkeypatch, caplog, request):
    monkeypatch.setattr(support, "problem", None)
    request.addfinalizer(support.warn.cache_clear)
    monkeypatch.delattr(torch._inductor.ir.ExternKernel, "codegen_comment")
    args = row_inputs(8, 64, device=DEVICE)
    for options in dict(options={"fused_norm": True}), dict(backend="fused_norm"):
        with fused_norm.record() as report:
            assert_contract(torch.compile(add_rms, **options)(*args), add_rms(*args), add_rms(*in_float64(args)))
        assert not report.sites
    (warning,) = (
        each for each in caplog.records if each.name.startswith("fused_norm") and each.levelno >= logging.WARNING
    )
    assert "codegen_comment" in warning.getMessage()


def test_a_mistake_in_the_users_own_pass_is_not_blamed_on_pytorch():
    options = {"post_grad_custom_post_pass": lambda graph: graph.no_such_attribute}
    with pytest.raises(Exception, match="no_such_attribute"):
        torch.compile(lambda x: x @ x, backend="fused_norm", options=options)(torch.ones(4, 4))
    assert support.problem is None


@pytest.mark.parametrize(
    ("expression", "is_missing"),
    [
        ("torch._C._gone()", True),
        ("[torch.fx.Graph._gone for _ in range(2)]", True),
        ("torch._gone.function()", True),
        ("torch._C._gone() if hasattr(torch._C, '_gone') else None", False),
        ("torch._inductor.cudagraph_trees.reset_cudagraph_trees()", False),
    ],
)
def test_which_names_a_module_of_compat_requires(expression, is_missing, tmp_path):
    (tmp_path / "uses_torch.py").write_text(f"import torch\ndef function():\n    return {expression}\n")
    spec = importlib.util.spec_from_file_location("uses_torch", tmp_path / "uses_torch.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with pytest.raises((AttributeError, ImportError), match="_gone") if is_missing else contextlib.nullcontext():
        dotted_names.check(module)
