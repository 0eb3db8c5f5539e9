"""Mistakes in a config that transformers would meet late, obscurely, or after minutes of building."""

import re
from collections.abc import Iterator
from typing import Any

from fused_norm.cli.errors import CommandError

MOST_LAYERS = 1000

# Each family has its own names for its fields, but they are made of the same words.
_LAYER_COUNT = re.compile(
    r"(.*_)?(n_?layer|num_layer|layers|depths?|blocks|stages|repeats|loops|cycles)(_per_(stack|stage|group|block))?"
    r"|num_hidden_groups|inner_group_num|num_self_attends_per_block"
)
_NUMBER = re.compile(
    r"(.*_)?(n|d|num|number|max|sizes?|dim|headdim|heads?|channels|rank|length|window|step|per|token_id|layer_ids"
    r"|eps|epsilon|theta|beta|factor|multiplier|m?scale|softcapping|dropout|rates?|range)(_.*)?"
)
_NOT_THE_MODELS = {"id2label", "label2id", "model_size", "task_specific_params"}
_NUMERAL = re.compile(r"\s*[-+]?\.?\d[\d.,_ ]*(e[-+]?\d+)?\s*", re.IGNORECASE)


def check_fields(name: str, fields: dict[str, Any]) -> None:
    """Before transformers sees them, as some of its configs make a list with an item for each layer."""
    for place, key, value in _leaves(fields):
        counts_layers = _LAYER_COUNT.fullmatch(key)
        if isinstance(value, str) and (counts_layers or _NUMBER.fullmatch(key)) and _NUMERAL.fullmatch(value):
            raise CommandError(f'the config of {name} gives {place} as the text "{value}": write a plain number')
        if counts_layers:
            _check_layers(name, place, value)


def check_derived_layers(name: str, config: Any, prefix: str = "") -> None:
    """Some families count their layers from a pattern or a list."""
    _check_layers(name, f"{prefix}num_hidden_layers", getattr(config, "num_hidden_layers", None))
    for key in config.sub_configs:
        if hasattr(inner := getattr(config, key, None), "sub_configs"):
            check_derived_layers(name, inner, f"{prefix}{key}.")


def _check_layers(name: str, place: str, count: Any) -> None:
    if isinstance(count, int | float) and count > MOST_LAYERS:
        raise CommandError(f"the config of {name} asks for {count:,} layers ({place}): the limit is {MOST_LAYERS:,}")


def _leaves(value: Any, place: str = "", key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each value with its place, such as `vision_config.depths[1]`, and the innermost key of that."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if key not in _NOT_THE_MODELS:
                yield from _leaves(inner, f"{place}.{key}" if place else key, key)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{place}[{index}]", key)
    else:
        yield place, key, value
