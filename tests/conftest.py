import os
import tempfile

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """One empty kernel cache a run, which the workers inherit."""
    if "FUSED_NORM_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["FUSED_NORM_CACHE_DIR"] = folder.name


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu" and not (
            torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
        ):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield
