"""For the examples that go on without a GPU."""

import torch


def why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # the first from a build without CUDA
        if "too old" in str(error):
            return f"The GPU's driver is too old for this PyTorch's CUDA {torch.version.cuda} (see `fused-norm doctor`)"
    return "No GPU"
