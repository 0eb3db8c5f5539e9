"""What was measured on one model of GPU, as a JSON file. `docs/reference/hardware.md` has the format."""

import dataclasses
import functools
import glob
import hashlib
import json
import logging
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fused_norm.kernels import cache
from fused_norm.printable import printable
from fused_norm.program.ir import Program
from fused_norm.records import TEXT, Schema, read_records

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    site: str
    rows: int
    config: tuple[int, ...] | None  # our fastest that gave the right result, if any did
    microseconds: float | None
    stock_microseconds: float


def describe(thing: Any) -> str:
    """For `Entry.site`. Defaults are left out, so that a field added later changes no text."""
    if isinstance(thing, Program):
        return thing.to_text()
    if not dataclasses.is_dataclass(thing):
        return str(thing).replace("torch.", "")
    fields = ((field, getattr(thing, field.name)) for field in dataclasses.fields(thing) if field.compare)
    parts = (f"{field.name}={describe(value)}" for field, value in fields if value != field.default)
    return f"{type(thing).__name__}({', '.join(parts)})"


def folder() -> Path:
    return cache.cache_dir() / "tuning"


def digest() -> str:
    """Of every table, since decisions follow from them."""
    names = glob.glob("*.json", root_dir=folder())  # unlike pathlib, it passes over a folder that cannot be entered
    return hashlib.sha256(b"".join(_read(folder() / name) for name in sorted(names))).hexdigest()


class Table:
    def __init__(self, gpu: str) -> None:
        self.gpu, self.path = gpu, folder() / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower())}.json"
        stored = _parse(self.path)
        self.entries, self.is_readable = dict(stored or {}), stored is not None

    def find(self, site: str, rows: int, within: float) -> Entry | None:
        """The nearest in rows, up to a factor of `within`."""

        def distance(entry: Entry) -> float:
            return max(entry.rows / rows, rows / entry.rows)

        nearest = min((entry for entry in self.entries.values() if entry.site == site), key=distance, default=None)
        return nearest if nearest and distance(nearest) <= within else None

    def add(self, entry: Entry) -> None:
        """Keeps what other processes have added, and never writes over a file that it cannot read."""
        with cache.lock(self.path):
            stored = _parse(self.path)
            self.entries |= (stored or {}) | {(entry.site, entry.rows): entry}
            if stored is not None:
                entries = [dataclasses.asdict(self.entries[key]) for key in sorted(self.entries)]
                text = json.dumps({"format_version": FORMAT_VERSION, "gpu": self.gpu, "entries": entries}, indent=1)
                cache.publish(text.encode(), self.path)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _parse(path: Path) -> dict[tuple[str, int], Entry] | None:
    if not os.path.exists(path):
        return {}
    try:
        return _entries(path.read_bytes())
    except OSError as error:
        _warn_once(path, error.strerror)
    except ValueError as error:
        _warn_once(path, str(error))
    return None


@functools.cache
def _warn_once(path: Path, cause: str) -> None:
    log.warning("the tuning table %s is ignored (%s): remove it, and tune again", printable(str(path)), cause)


@functools.lru_cache(maxsize=4)  # a table is opened for every site
def _entries(content: bytes) -> dict[tuple[str, int], Entry]:
    entries = [_entry(**each) for each in read_records(content, FORMAT_VERSION, "entries", _ENTRY)]
    return {(entry.site, entry.rows): entry for entry in entries}


def _entry(site: str, rows: int, config: Any, microseconds: float | None, stock_microseconds: float) -> Entry:
    if config is None:
        return Entry(site, int(rows), None, None, stock_microseconds)
    if microseconds is None:
        raise ValueError(f"the entry for {site!r} at {rows} rows has a config but no microseconds")
    return Entry(site, int(rows), tuple(map(int, config)), microseconds, stock_microseconds)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value)


_ENTRY: Schema = {
    "site": TEXT,
    "rows": ("a whole number above 0", lambda value: _is_whole(value) and value > 0),
    "config": (
        "a list of whole numbers or null",
        lambda value: value is None or (isinstance(value, list) and all(map(_is_whole, value))),
    ),
    "microseconds": ("a number or null", lambda value: value is None or _is_number(value)),
    "stock_microseconds": ("a number", _is_number),
}
