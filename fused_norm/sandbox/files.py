"""Stops the user's code before it changes a file, or starts a thread or a process that could."""

import contextlib
import functools
import os
import sys
import threading
from typing import Any

import torch

from fused_norm.compat import dry_run as dry_run_compat
from fused_norm.sandbox.culprit import is_the_users_code, is_watched
from fused_norm.sandbox.out_of_bounds import UsedUp

_CHANGES = "chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "symlink", "truncate", "utime"
_EVENTS = {
    **dict.fromkeys(["open", "shutil.rmtree", "sqlite3.connect", *(f"os.{it}" for it in _CHANGES)], "change {!r}"),
    **dict.fromkeys(["os.exec", "os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"], "start a process"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@functools.cache
def install_audit_hook() -> None:
    """Python cannot remove one, so it stays, and does nothing outside a dry run."""
    events, watched = _EVENTS, is_watched.get  # it outlives this module's globals

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in events and watched():
            _check(event, args)

    dry_run_compat.never_trace(hook)
    sys.addaudithook(hook)


@torch.compiler.disable
def _check(event: str, args: tuple[Any, ...]) -> None:
    if not _is_harmless(event, args) and is_the_users_code():
        raise UsedUp(f"it would {_EVENTS[event].format(*args)}")


def _is_harmless(event: str, args: tuple[Any, ...]) -> bool:
    if event == "open":
        path, _, flags = args
        return not flags & _WRITING or path in (os.devnull, 1, 2)
    return event == "os.mkdir" and os.path.isdir(args[0])


def guard_unaudited_calls(until: contextlib.ExitStack) -> None:
    """Of the modules that are loaded. A file that C++ or Rust opens raises no audit event, and a thread may not."""
    for owner, name in dry_run_compat.native_writers():
        _guard(owner, name, "save them", until)
    for module in "safetensors", "safetensors.numpy", "safetensors.torch":
        _guard(sys.modules.get(module), "serialize_file", "save them", until)
    _guard(threading.Thread, "start", "start a thread", until)


def _guard(owner: object, name: str, deed: str, until: contextlib.ExitStack) -> None:
    original = getattr(owner, "__dict__", {}).get(name)
    if original is None or hasattr(original, "is_guarded"):
        return
    call = getattr(owner, name)

    @torch.compiler.disable
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_the_users_code():
            raise UsedUp(f"it would {deed}")
        return call(*args, **kwargs)

    guarded.is_guarded = True
    until.callback(setattr, owner, name, original)
    setattr(owner, name, guarded)
