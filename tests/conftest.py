import os
import tempfile
from collections import Counter

import pytest
import speedups
import torch
from hypothesis import settings

from fused_norm import record, support
from fused_norm.kernels.cache import toolchain
from fused_norm.ops import building
from fused_norm.ops.target import dsl_problem
from fused_norm.tuning import table

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# On CPUs with 16-bit arithmetic, freezing would give the GEMMs to oneDNN before an emulated pass sees them.
torch._inductor.config.cpp.weight_prepack = False
speedups.build_sooner()


def pytest_addoption(parser):
    parser.addoption("--expect-torch", metavar="VERSION", help="fail unless this is the torch that was imported")
    parser.addoption("--sample-plans", action="store_true", help="run every third case of each test in tests/planning")


def pytest_sessionstart(session):
    expected = session.config.getoption("--expect-torch")
    if expected and torch.__version__.partition("+")[0] != expected:
        raise pytest.UsageError(f"expected torch {expected}, but imported {torch.__version__} from {torch.__file__}")
    if support.problem:
        raise pytest.UsageError(support.describe())


def pytest_configure(config):
    """One empty kernel cache a run, which the workers inherit."""
    config.addinivalue_line("markers", "plants_a_bug: makes a pass raise, to see it recover")
    config.addinivalue_line("markers", "slow: left out on the second version of PyTorch")
    config.addinivalue_line("markers", "every_case: kept whole by --sample-plans")
    if "FUSED_NORM_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["FUSED_NORM_CACHE_DIR"] = folder.name


def sample_plans(config, items):
    """Every third, since every second would always take the same side of a flag."""
    seen, kept, dropped = Counter(), [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_sampled = item.path.parent.name == "planning" and not item.get_closest_marker("every_case")
        (dropped if is_sampled and seen[test] % 3 else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(trylast=True)  # after -m
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample-plans"):
        sample_plans(config, items)
    for item in items:
        if item.path.parent.name == "gpu" and not (
            torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
        ):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


def pytest_collection_finish():
    speedups.trace_sooner()
    pytest.Function.runtest = speedups.with_a_deep_stack(pytest.Function.runtest)


@pytest.fixture(autouse=True)
def no_bug_is_swallowed(request, caplog):
    """A pass that raises leaves a correct graph, so no other check would notice."""
    yield
    if not request.node.get_closest_marker("plants_a_bug"):
        assert not [each.exc_info for each in caplog.get_records("call") if "a bug in fused-norm" in each.message]
        assert not support.problem


@pytest.fixture(autouse=True)
def every_reason_has_a_code():
    with record() as report:
        yield
    assert not [site.reason for site in report.sites if site.reason and not site.code]


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "folder", lambda: tmp_path / "tuning")  # one test's timings must not decide another's
    torch.manual_seed(0)
    torch._dynamo.reset()
    for remembered in (toolchain, dsl_problem):
        remembered.cache_clear()
    building.failures.clear()
    limit = torch._dynamo.config.recompile_limit  # transformers' `generate` raises it for good
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=limit):
        yield
