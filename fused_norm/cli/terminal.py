"""Writes to the terminal, and keeps the control characters of a config or a path from it, whoever quotes them."""

import contextlib
import logging
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from fused_norm.printable import printable, printable_lines
from fused_norm.report import USUAL_WIDTH


def show(line: str) -> None:
    print(printable(line), flush=True)


def width() -> int:
    """A file or a pipe gets the same text wherever the command runs."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else USUAL_WIDTH


def complain(message: str) -> None:
    """In one line."""
    print("fused-norm:", printable(re.sub(r"\n\s*", " ", message.strip())), file=sys.stderr)


@contextlib.contextmanager
def relaying() -> Iterator[None]:
    """For warnings and logs. Libraries bring handlers of their own, so it is the records that are made printable."""
    previous = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_PrintableRecord)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.")  # about model code that the user did not write
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            yield
    finally:
        logging.setLogRecordFactory(previous)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """transformers, and the packages that it imports when it finds them, warn about things that we do not use."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


class _PrintableRecord(logging.LogRecord):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info:
            self.exc_text = printable_lines(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return printable_lines(super().getMessage())
