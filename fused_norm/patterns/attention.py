"""Recognises the attention of a few queries by meaning: as one of PyTorch's ops, or as two products and a softmax."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.kernels.attention.config import MOST_TOKENS
from fused_norm.ops.shapes import equal, hint, same_shape
from fused_norm.patterns.masks import Mask, mask_of
from fused_norm.patterns.nodes import (
    ADD,
    RESHAPE,
    aten,
    is_cast,
    is_op,
    is_tensor,
    is_widening,
    op_name,
    operand,
    readers,
    sole_reader,
    strip,
    value,
)
from fused_norm.patterns.norm import NearMiss
from fused_norm.patterns.products import factors_of
from fused_norm.patterns.scalars import match_scaled
from fused_norm.patterns.softmax import softmax_input

GROUPING_ATTENTIONS = (  # these take keys and values with fewer heads than the queries
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
ATTENTIONS = *GROUPING_ATTENTIONS, aten._scaled_dot_product_efficient_attention.default
ATTENTION_BACKWARDS = tuple(getattr(aten, f"{op.overloadpacket.__name__}_backward").default for op in ATTENTIONS)
BIAS_NAMES = "attn_bias", "attn_mask"


@dataclass(frozen=True)
class Attention:
    """`softmax(cap * tanh(scale * q @ keys.mT) + mask) @ values`. All are (sequences, heads, tokens, width).

    The keys and the values may have fewer heads, each of which serves a run of the queries'.
    """

    q: Node
    keys: Node
    values: Node
    output: Node
    scale: float = 1.0
    cap: float | None = None
    mask: Mask | None = None
    empty_is_nan: bool = False  # for a query that may attend to nothing, which otherwise gives zeros


def is_attention(node: Node) -> bool:
    return is_op(node, *ATTENTIONS) or is_short_attention(node)


def is_short_attention(node: Node) -> bool:
    """Whether it ends an attention of a few queries over other tokens than themselves."""
    if is_op(node, *ATTENTIONS):
        queries, keys = (value(operand(node, index)).shape[-2] for index in range(2))
    elif (factors := factors_of(node, rank=3)) and softmax_input(strip(_unflattened(factors[0]), _trims)):
        queries, keys = value(factors[0]).shape[-2:]
    else:
        return False
    return 0 < (hint(queries) or 0) <= MOST_TOKENS and not equal(queries, keys)


def recognise_attention(root: Node) -> Attention | NearMiss:
    found = _called(root) if is_op(root, *ATTENTIONS) else _spelled_out(root)
    if isinstance(found, NearMiss):
        return found
    if not all(value(each).ndim == 4 for each in (found.q, found.keys, found.values, found.output)):
        return NearMiss("its tensors are not sequences of heads of tokens")
    keys, values = unrepeated(found.keys), unrepeated(found.values)
    are_alike = equal(value(keys).shape[1], value(values).shape[1])
    return replace(found, keys=keys, values=values) if are_alike else found


def unrepeated(heads: Node) -> Node:
    """The tensor of which `heads` has each head several times in a row, or else `heads`."""
    expanded = strip(operand(heads), _changes_nothing) if is_op(heads, *RESHAPE) else heads
    if not is_op(expanded, aten.expand.default) or value(expanded).ndim != 5:
        return heads
    if not is_op(widened := operand(expanded), aten.unsqueeze.default) or operand(widened, 1) % 5 != 2:
        return heads
    sequences, count, copies, *rest = value(expanded).shape
    is_repeat = same_shape(value(operand(widened)).shape, (sequences, count, *rest))
    is_merged = same_shape(value(heads).shape, (sequences, count * copies, *rest))
    return strip(operand(widened), is_widening) if is_repeat and is_merged else heads


def bias_of(call: Node) -> Node | None:
    return next(filter(None, map(named_arguments(call).get, BIAS_NAMES)), None)


def backwards_of(call: Node) -> list[Node]:
    """In a joint graph. They read its logsumexp."""
    users = (user for result in call.users for user in result.users if is_op(user, *ATTENTION_BACKWARDS))
    return [user for user in dict.fromkeys(users) if operand(named_arguments(user)["logsumexp"]) is call]


def named_arguments(call: Any) -> dict[str, Any]:
    return dict(zip(compat.argument_names(call.target), call.args, strict=False)) | call.kwargs


def _called(call: Any) -> Attention | NearMiss:
    arguments = named_arguments(call)
    if arguments.get("dropout_p"):
        return NearMiss("it has dropout")
    if arguments.get("is_causal"):
        return NearMiss("it has is_causal, which does not count the positions in a cache")
    results = [each for each in readers(call) if readers(each)]
    if len(results) != 1 or not is_op(results[0], operator.getitem) or operand(results[0], 1) != 0:
        return NearMiss("the graph also needs its logsumexp")
    q, keys, values = call.args[:3]
    scale = arguments.get("scale")
    if isinstance(scale, Node):
        return NearMiss("its scale is computed from a dynamic size")
    scale = 1 / math.sqrt(hint(value(q).shape[-1]) or 1) if scale is None else scale
    return Attention(q, keys, values, results[0], scale, mask=mask_of(bias) if (bias := bias_of(call)) else None)


def _spelled_out(product: Node) -> Attention | NearMiss:
    weights, values = map(_unflattened, factors_of(product, rank=3) or ())
    if (softmax := softmax_input(weights)) is None:
        return NearMiss("its softmax takes more than the cache's scores, as with sinks")
    output = _result_of(product, (*value(weights).shape[:-1], value(values).shape[-1]))
    if output is None or not same_shape(value(weights).shape[:-2], value(values).shape[:-2]):
        return NearMiss("its tensors are not sequences of heads of tokens")
    found = Attention(weights, weights, values, output, empty_is_nan=not softmax.is_safe)
    return _with_scores(softmax.scores, found) or NearMiss(
        f"its scores end in {op_name(strip(softmax.scores))}, and are not a product of heads of one shape "
        "with no more than a scale, a cap and a mask"
    )


def _with_scores(node: Any, found: Attention) -> Attention | None:
    """`found` has what lies between `node` and the softmax."""
    node, is_last = strip(node), found.scale == 1 and found.cap is None and found.mask is None
    if not is_tensor(node) or not same_shape(value(node).shape, value(found.q).shape):
        return None
    if (scaled := match_scaled(node)) and not scaled[1].factor:
        return _with_scores(scaled[0], replace(found, scale=found.scale * scaled[1].number))
    if is_op(node, aten.tanh.default) and found.cap is None:
        return _with_scores(operand(node), replace(found, scale=1.0, cap=found.scale))
    if is_op(node, *RESHAPE) and (factors := factors_of(strip(operand(node)), rank=3)):
        return _with_factors(_unflattened(factors[0]), _unflattened(factors[1]), found)
    ways = _ways_to_mask(node) if is_last else []
    return next(filter(None, (_with_scores(scores, replace(found, mask=mask)) for scores, mask in ways)), None)


def _ways_to_mask(node: Node) -> list[tuple[Any, Mask]]:
    if is_op(node, *ADD) and not node.kwargs and all(map(is_tensor, node.args)):
        return [(operand(node, index), mask_of(operand(node, 1 - index))) for index in range(2)]
    ways = ((operand(node, index), Mask.filling(node, index)) for index in (1, 2) if is_op(node, aten.where.self))
    return [(scores, mask) for scores, mask in ways if mask]


def _with_factors(q: Node, transposed: Node, found: Attention) -> Attention | None:
    """PyTorch's own spelling scales both, in fp32."""
    scale, leading = found.scale, value(found.q).shape[:-2]
    factors = []
    for factor in (q, transposed):
        if (scaled := match_scaled(factor)) and not scaled[1].factor:
            factor, scale = scaled[0], scale * scaled[1].number
        factors.append(factor)
    q, transposed = factors
    if not is_op(transposed, aten.permute.default) or list(operand(transposed, 1)) != [0, 1, 3, 2]:
        return None
    if not all(same_shape(value(each).shape[:-2], leading) for each in factors):
        return None
    return replace(found, q=q, keys=strip(operand(transposed), _changes_nothing), scale=scale)


def _result_of(product: Node, shape: Any) -> Node | None:
    """With its heads apart again, and as narrow as it gets."""
    node = product
    while is_cast(reader := sole_reader(node)) or (is_op(reader, *RESHAPE) and same_shape(value(reader).shape, shape)):
        if is_cast(reader) and value(reader).dtype == torch.float32:
            break
        node = reader
    return node if same_shape(value(node).shape, shape) else None


def _unflattened(matrices: Node) -> Node:
    """The tensor whose leading dimensions were merged for a batched product."""
    matrices = strip(matrices, _changes_nothing)
    is_merge = is_op(matrices, *RESHAPE) and same_shape(value(matrices).shape[-2:], value(operand(matrices)).shape[-2:])
    return strip(operand(matrices), _changes_nothing) if is_merge else matrices


def _trims(node: Any) -> bool:
    return is_cast(node) or is_op(node, aten.slice.Tensor, aten.clone.default)


def _changes_nothing(node: Any) -> bool:
    if is_widening(node) or is_op(node, aten.clone.default):
        return True
    return is_op(node, aten.expand.default, *RESHAPE) and same_shape(value(node).shape, value(operand(node)).shape)
