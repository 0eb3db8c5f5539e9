"""Connects the backend and Inductor's flag to our passes, or to stock Inductor where this PyTorch cannot run them."""

from collections.abc import Callable
from typing import Any

from fused_norm import backend, fingerprint, support
from fused_norm.compat import flag, packages, workarounds
from fused_norm.report import Report

if not support.problem:
    with support.setting_up():  # these subclass Inductor's classes, and register our lowerings
        from fused_norm import dry_run
        from fused_norm.passes import findings, hook


def install() -> None:
    backend.register()
    if not _add_flag():
        support.warn()  # a later use of the flag would never reach us
    if not support.problem:
        workarounds.install(_is_tracing_for_us)
        packages.install()


def _add_flag() -> bool:
    with support.setting_up():
        flag.add_to_config(lambda: support.problem or fingerprint.of_compiles())
        flag.route_compiles(_compile_fx)
        return True
    return False


def _compile_fx(stock: Callable[..., Any], **arguments: Any) -> Any:
    if not support.problem:
        with support.compiling():
            return hook.compile_fx(stock, **arguments)
    support.warn()
    return stock(**arguments)


def _is_tracing_for_us() -> bool:
    with support.compiling():
        compiler, options = workarounds.current_backend()
        if compiler is backend.fused_norm_backend:
            return flag.is_on({flag.FLAG: True} | options)
        return findings.wanted.get() is not None or (compiler is workarounds.INDUCTOR and flag.is_on(options))
    return False


def _explain_nothing(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """An empty report, as a compile would give: this PyTorch cannot run our passes."""
    support.warn()
    return Report()


explain = _explain_nothing if support.problem else dry_run.explain
