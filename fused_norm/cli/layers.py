"""`--layers`: shortens a config's stacks, so that the layers left out are never built."""

import re
from collections.abc import Iterator
from typing import Any

from fused_norm.cli.errors import CommandError

# Not the stacks of convolutions or of stages, where each layer changes the shape for the next.
_DEPTH = re.compile(
    r"(n|num)_((hidden|encoder|decoder|single|mmdit|single_dit)_)?layers?|(en|de)coder_(num_hidden_)?layers|depths?"
    r"|transformer_layers_per_block"
)
_ONE_FOR_EACH_LAYER = re.compile(r"(\w+_)?layer_types|layers_block_type|no_rope_layers|attention_layers")


def keep_first_layers(config: Any, count: int) -> None:
    stacks = list(_stacks(config))
    if not stacks:
        raise CommandError("--layers does not apply: the config has no count of layers that is known here")
    for fields, key in stacks:
        depth = fields[key]
        fields[key] = min(depth, count) if isinstance(depth, int) else [min(each, count) for each in depth]
        for other, value in fields.items():
            if _ONE_FOR_EACH_LAYER.fullmatch(other) and isinstance(value, list | tuple) and len(value) == depth:
                fields[other] = value[:count]


def _stacks(config: Any) -> Iterator[tuple[dict[str, Any], str]]:
    fields = vars(config)
    for key, value in fields.items():
        if key in getattr(config, "sub_configs", ()) and value is not None:
            yield from _stacks(value)
        elif _DEPTH.fullmatch(key) and all(type(each) is int for each in _as_list(value)):
            yield fields, key


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
