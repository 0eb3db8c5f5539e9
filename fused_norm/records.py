"""Reads what a stored report and a tuning table both are: a format version and a list of records, in JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, tuple[str, Callable[[Any], bool]]]  # what each stored field must be: in words, and as a test
TEXT = "text", lambda value: isinstance(value, str)


def read_records(content: bytes, version: int, name: str, schema: Schema) -> list[dict[str, Any]]:
    """The list called `name`. Raises `ValueError` with the first fault."""
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from error
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise ValueError("it has no format_version")
    if stored["format_version"] != version:
        raise ValueError(f"this release reads format version {version}, not {json.dumps(stored['format_version']):.60}")
    if not isinstance(stored.get(name), list):
        raise ValueError(f"it has no list of {name}")
    for index, each in enumerate(stored[name]):
        _check_record(each, f"{name}[{index}]", schema)
    return stored[name]


def _check_record(stored: Any, place: str, schema: Schema) -> None:
    if not isinstance(stored, dict):
        raise ValueError(f"{place} must be an object, not {json.dumps(stored):.60}")
    for key, (expected, is_valid) in schema.items():
        if key not in stored:
            raise ValueError(f"{place} has no {key}")
        if not is_valid(stored[key]):
            raise ValueError(f"{place}.{key} must be {expected}, not {json.dumps(stored[key]):.60}")
    if unknown := stored.keys() - schema.keys():
        raise ValueError(f"{place} has the unknown field {json.dumps(min(unknown)):.60}")
