"""Puts the stand-ins in place, and takes them away again."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from fused_norm.compat import dry_run as dry_run_compat
from fused_norm.sandbox import files
from fused_norm.sandbox.culprit import watching
from fused_norm.sandbox.process import restoring_process_state
from fused_norm.sandbox.stand_ins import StandIns


@contextlib.contextmanager
def sandboxed(stand_ins: StandIns) -> Iterator[None]:
    on_meta = torch.get_default_device().type == "meta"
    files.install_audit_hook()
    with restoring_process_state(), contextlib.ExitStack() as guards:
        try:
            stand_ins.bindings.apply()
            files.guard_unaudited_calls(guards)
            with (
                dry_run_compat.forgetful_dynamo(),
                _importing_for_real(stand_ins, guards),
                torch.device("cpu") if on_meta else contextlib.nullcontext(),
                stand_ins.fake_mode,
                watching(True),
            ):
                yield
        finally:
            stand_ins.bindings.undo()


@contextlib.contextmanager
def _importing_for_real(stand_ins: StandIns, guards: contextlib.ExitStack) -> Iterator[None]:
    """A module stays loaded, so it must not be built from stand-ins. Python has no public hook around a load."""
    bootstrap: Any = importlib._bootstrap
    load, thread = bootstrap._find_and_load_unlocked, threading.get_ident()

    @torch.compiler.disable
    def load_for_real(name: str, *args: Any) -> Any:
        if threading.get_ident() != thread:
            return load(name, *args)
        bootstrap._find_and_load_unlocked = load
        stand_ins.bindings.undo()
        try:
            with watching(False), dry_run_compat.outside_of_fake_mode(), stand_ins.catching_up_with_import(name):
                return load(name, *args)
        finally:
            stand_ins.bindings.apply()
            files.guard_unaudited_calls(guards)
            bootstrap._find_and_load_unlocked = load_for_real

    bootstrap._find_and_load_unlocked = load_for_real
    try:
        yield
    finally:
        bootstrap._find_and_load_unlocked = load
