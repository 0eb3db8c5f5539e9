"""Progress on stderr: a bar on a terminal, and a line a step in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from fused_norm.printable import printable

_BAR_LENGTH = 24


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call after each step, with a few words on what was done."""
    start, done, is_terminal = time.monotonic(), 0, sys.stderr.isatty()

    def show(what: str) -> None:
        line = f"{done}/{total}  {time.monotonic() - start:.0f} s  {printable(what)}"
        if is_terminal:
            bar = ("#" * (_BAR_LENGTH * done // max(total, 1))).ljust(_BAR_LENGTH)
            print(f"\r\x1b[K[{bar}] {line}", end="", file=sys.stderr, flush=True)
        elif done:
            print(line, file=sys.stderr, flush=True)

    def advance(what: str) -> None:
        nonlocal done
        done += 1
        show(what)

    show("")
    try:
        yield advance
    finally:
        if is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
