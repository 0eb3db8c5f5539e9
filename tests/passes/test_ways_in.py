import re

import pytest
import torch
from helpers import DEVICE, add_rms, row_inputs, run_python
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache, run_and_get_code

import fused_norm


@pytest.fixture(autouse=True)
def emulating():
    with fused_norm.config.patch(emulate="sm_90"):
        yield


def generated_code(fn=add_rms, **kwargs):
    _, codes = run_and_get_code(torch.compile(fn, **kwargs), *row_inputs(8, 64, device=DEVICE))
    return codes[-1]  # the autotuner compiles stock's candidate first


def is_ours(code):
    return "row_launcher(" in code


@pytest.mark.parametrize(
    "kwargs",
    [
        {"backend": fused_norm.fused_norm_backend},
        {"backend": "fused_norm", "mode": "max-autotune-no-cudagraphs", "fullgraph": True},
        {"options": {"fused_norm": True}},
    ],
    ids=["function", "name", "option"],
)
def test_arguments(kwargs):
    with fused_norm.config.patch(force=True):  # or on a GPU the autotuner may prefer stock
        assert is_ours(generated_code(**kwargs))
    assert not inductor_config.fused_norm


def test_the_flag():
    with inductor_config.patch(fused_norm=True):
        assert is_ours(generated_code())
        assert not is_ours(generated_code(options={"fused_norm": False}))
    assert not is_ours(generated_code())


def test_mode_and_options_reach_inductor():
    seen = []
    with inductor_config.patch(
        post_grad_custom_post_pass=lambda graph: seen.append((inductor_config.max_autotune, inductor_config.dce))
    ):
        generated_code(backend="fused_norm", mode="max-autotune-no-cudagraphs")
        generated_code(backend="fused_norm", options={"dce": True})
    assert list(dict.fromkeys(seen)) == [(True, False), (False, True)]  # the autotuner also compiles stock's candidate
    with pytest.raises(RuntimeError, match="Unexpected optimization option no_such_option"):
        generated_code(backend="fused_norm", options={"no_such_option": True})


@pytest.mark.parametrize("hook", ["post_grad_custom_pre_pass", "post_grad_custom_post_pass", "joint_custom_post_pass"])
@pytest.mark.parametrize("as_option", [False, True])
def test_the_users_passes_keep_running(hook, as_option):
    graphs = []
    setting = {hook: lambda graph: graphs.append(graph)}
    with inductor_config.patch({} if as_option else setting):
        assert is_ours(generated_code(backend="fused_norm", options=setting if as_option else None))
    assert len(graphs) == 1


def test_everything_that_changes_the_code_is_in_the_cache_key():
    class UsersPass(CustomGraphPass):
        def __init__(self, version):
            self.version = version

        def __call__(self, graph):
            pass

        def uuid(self):
            return self.version

    def hits(users_pass="a", **settings):
        before = counters["inductor"]["fxgraph_cache_hit"]
        with fused_norm.config.patch(settings), inductor_config.patch(post_grad_custom_pre_pass=UsersPass(users_pass)):
            generated_code(backend="fused_norm")
        return counters["inductor"]["fxgraph_cache_hit"] > before

    with fresh_cache():
        assert [hits(), hits()] == [False, True]
        assert not any([hits(users_pass="b"), hits(force=True), hits(plain_norm=False), hits(emulate="sm_80")])


def test_a_misaligned_first_call_does_not_choose_the_kernel_for_later_processes():
    def alignment(offset):
        x, r, w = row_inputs(8, 64, device=DEVICE)
        x = x.new_ones(8 * 64 + offset)[offset:].view(8, 64)
        _, (code,) = run_and_get_code(torch.compile(add_rms, backend="fused_norm"), x, r, w)
        return re.search(r"alignment=(\d)", code)[1]

    assert [alignment(1), alignment(0), alignment(4)] == ["1", "8", "4"]


def test_the_environment_variable_and_a_light_import():
    code = """
        import sys, threading, torch, fused_norm
        print("cutlass" in sys.modules, torch.cuda.is_initialized())
        thread = threading.Thread(target=lambda: print(torch._inductor.config.fused_norm))
        thread.start(), thread.join()
    """
    assert run_python(code, TORCHINDUCTOR_FUSED_NORM=1)[0].split() == ["False", "False", "True"]
