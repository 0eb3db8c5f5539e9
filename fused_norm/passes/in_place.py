"""Where our launches write, if not to buffers of their own: into a `cat`, or over an input of the graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.compat import V, ir
from fused_norm.ops.placing import cat_in_place, stored
from fused_norm.passes.launch import layout_of
from fused_norm.patterns.kv_cache import is_written_back
from fused_norm.patterns.nodes import (
    is_returned_through_views,
    is_view,
    operand,
    readers,
    readers_through_views,
    strip,
    value,
)
from fused_norm.planning.joins import Join, places_in

_PLACE = "fused_norm_place"


def places_for(op: Node, call: Any, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """For the outputs that go into a `cat`. Inductor's passes have run since ours, so each is looked at again."""
    places = {}
    for output in readers(op) if hasattr(call, "can_write") else ():
        name, join = names[operand(output, 1)], Join.after(output)
        is_only_reader = sum(operand(each, 1) == operand(output, 1) for each in readers(op)) == 1
        if join and join.cat.target is cat_in_place and is_only_reader and call.can_write(name, join.place):
            places[name] = output.meta[_PLACE] = join.place
    return places


def overwritten_by(op: Node, given: Any, buffers: Any, names: Sequence[str]) -> dict[str, Any]:
    """The inputs that the graph overwrites with the outputs of the same names: all that the op can update, or none."""
    sources, inputs = type(given)(*op.args, **op.kwargs), {}
    for name in getattr(given, "updatable", ()):
        outputs = [each for each in readers(op) if names[operand(each, 1)] == name]
        if (
            len(outputs) != 1
            or is_returned_through_views(outputs[0])
            or not is_written_back(outputs[0], getattr(sources, name))
        ):
            return {}
        if getattr(given, name).get_name() != getattr(buffers, name).get_name():  # a copy, for other strides
            return {}
        inputs[name] = getattr(given, name)
    return inputs


@compat.register_lowering(cat_in_place)
def _cat(parts: Sequence[Any], dim: int = 0) -> Any:
    node = V.graph.current_node
    whole = ir.ConcatKernel(name=None, layout=layout_of(value(node)), inputs=[])
    storage = ir.StorageBox(whole)

    def view_at(place: torch.Tensor) -> Any:
        return ir.ReinterpretView(data=storage, layout=layout_of(place, place.storage_offset()))

    def written(part: Any, source: Node, place: torch.Tensor) -> Any:
        if _PLACE not in source.meta:
            return ir.ConcatKernel.realize_into(_unshared(part, source), view_at(place))
        buffer: Any = V.graph.get_buffer(part.get_name())
        buffer.layout = ir.NonOwningLayout(view_at(source.meta.pop(_PLACE)))
        return buffer

    sources = (strip(part, is_view) for part in operand(node))
    whole.inputs = whole.unwrap_storage(list(map(written, parts, sources, places_in(node))))
    whole.name = V.graph.register_buffer(whole)
    V.graph.register_operation(whole)
    return ir.TensorBox(storage)


@compat.register_lowering(stored)
def _stored(x: Any) -> Any:
    node = V.graph.current_node
    rows = ir.ExternKernel.require_exact_strides(_unshared(x, strip(operand(node), is_view)), value(node).stride())
    rows.realize()
    return rows if isinstance(rows, ir.TensorBox) else ir.TensorBox(rows)


def _unshared(x: Any, source: Node) -> Any:
    """Inductor took the op's result for new memory, which it may write to or return beside `source`."""
    return compat.lowered_copy(x) if len(list(readers_through_views(source))) > 1 else x
