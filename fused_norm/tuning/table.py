"""What was measured on one model of GPU, as a JSON file. `docs/tuning.md` has the format."""

import dataclasses
import functools
import glob
import hashlib
import json
import logging
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fused_norm.kernels import cache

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
    return _parse_text(_read(path), path)


@functools.lru_cache(maxsize=4)  # a table is opened for every site, and a broken one should warn once
def _parse_text(text: bytes, path: Path) -> dict[tuple[str, int], Entry] | None:
    try:
        stored = json.loads(text)
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"its format version is {stored['format_version']}, and this release reads {FORMAT_VERSION}"
            )
        entries = [_entry(**each) for each in stored["entries"]]
    except (ValueError, KeyError, TypeError) as error:
        log.warning("the tuning table %s is ignored (%s): remove it, and tune again", path, error)
        return None
    return {(entry.site, entry.rows): entry for entry in entries}


def _entry(site: str, rows: int, config: Any, microseconds: Any, stock_microseconds: float) -> Entry:
    if rows < 1 or not math.isfinite(stock_microseconds):
        raise ValueError(f"an entry has {rows} rows and {stock_microseconds} microseconds")
    if config is not None:
        return Entry(str(site), int(rows), tuple(map(int, config)), float(microseconds), stock_microseconds)
    return Entry(str(site), int(rows), None, None, stock_microseconds)
