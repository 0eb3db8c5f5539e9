"""torchao asks about this machine, which a model that is only traced does not run on."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def as_on_a_gpu(has_fp8: bool = False) -> Iterator[None]:
    answers: dict[tuple[str, str], Any] = {}
    answers["torchao.kernel.intmm", "_cpu_is_vnni_supported"] = lambda: False  # else a shift that no GPU runs
    if has_fp8:
        answers["torchao.quantization.quant_api", "_check_hardware_support"] = lambda *_: None
    with contextlib.ExitStack() as stack:
        for (module, name), answer in answers.items():
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(mock.patch.object(sys.modules[module], name, answer))
        yield
