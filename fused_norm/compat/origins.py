"""The private PyTorch names that tell which modules a graph came from."""

import inspect

from torch import nn
from torch._dynamo import eval_frame, symbolic_convert


def modules_in_sight() -> list[nn.Module]:
    """Those whose calls led from `torch.compile` to the frame that Dynamo is compiling, and those that it has met."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return []
    met = [*translator.f_locals.values(), *translator.output.side_effects.keepalive]
    return [each for each in (*_callers(), *met) if issubclass(type(each), nn.Module)]


def _callers() -> list[nn.Module]:
    """Outermost first. After a graph break, the frame being compiled may be that of an inner module."""
    frame, modules, compiled = inspect.currentframe(), [], 0
    while frame and (frame := frame.f_back):
        if frame.f_code is nn.Module._call_impl.__code__:
            modules.append(frame.f_locals["self"])
        elif frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            compiled = len(modules)
    return modules[:compiled][::-1]
