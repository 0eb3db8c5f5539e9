"""Embeds an image's patches by a matrix product, where a model does so by a convolution and then transposes it.

The product writes tokens in rows, as the norms read them. cuDNN is also slow on so few channels.
"""

import math
from functools import partial

import torch
from torch.fx import Graph, Node

from fused_norm.kernels.gemm.spec import GEMM_DTYPES, VECTOR
from fused_norm.ops.addressing import levels_of
from fused_norm.ops.shapes import equal, is_row_major, same_shape, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import aten, is_op, is_pointwise, is_view, operand, readers, value
from fused_norm.planning import editing

_MOST_CHANNELS = 16  # with more, copying the patches could cost more than it saves


def embed_patches(graph: Graph) -> None:
    for convolution in filter(_cuts_patches, graph.find_nodes(op="call_function", target=aten.convolution.default)):
        views = [convolution]
        while (reader := nodes.sole_reader(views[-1])) and nodes.is_tensor(reader) and is_view(reader):
            views.append(reader)
        tokens = views[-1]
        if _are_tokens(value(tokens), value(convolution)) and all(map(_takes_rows, readers(tokens))):
            with graph.inserting_before(convolution):
                product = _product(convolution)
            with graph.inserting_before(tokens):
                editing.substitute([tokens], editing.reshaped(product, value(tokens).shape, tokens))
            editing.erase_unused(views)


def _cuts_patches(convolution: Node) -> bool:
    image, weight = (value(operand(convolution, index)) for index in range(2))
    stride, padding, dilation, is_transposed, _, groups = (operand(convolution, index) for index in range(3, 9))
    if image.dtype not in GEMM_DTYPES or any(map(symbols, (*image.shape[1:], *weight.shape))) or not weight.numel():
        return False
    is_plain = groups == 1 and not is_transposed and set(padding) == {0} and set(dilation) == {1}
    tiles = list(stride) == list(weight.shape[2:]) and image.ndim == weight.ndim
    is_whole = tiles and not any(size % step for size, step in zip(image.shape[2:], stride, strict=True))
    return is_plain and is_whole and image.shape[1] <= _MOST_CHANNELS and not equal(image.shape[0], 0)


def _are_tokens(view: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether it has the patches in order, each with all its channels."""

    def steps(tensor: torch.Tensor) -> list:
        levels = levels_of(tensor, tensor.shape, range(tensor.ndim - 1))
        return [
            tensor.storage_offset(),
            tensor.shape[-1],
            tensor.stride(-1),
            *(size for each in levels for size in each),
        ]

    return view.ndim > 1 and view.dtype == result.dtype and same_shape(steps(view), steps(result.movedim(1, -1)))


def _takes_rows(reader: Node) -> bool:
    """It would not notice another layout of its operand."""
    if is_op(reader, aten.clone.default, aten.copy.default) and nodes.is_returned_through_views(reader):
        return False  # Inductor would drop it, and two that are returned would then alias
    return (is_pointwise(reader) or is_op(reader, aten.cat.default)) and is_row_major(value(reader))


def _product(convolution: Node) -> Node:
    image, weight, bias, patch = (operand(convolution, index) for index in range(4))
    channels, *sizes = map(int, value(image).shape[1:])
    cut = [each for size, step in zip(sizes, patch, strict=True) for each in (size // step, step)]
    depth, rank = channels * math.prod(patch), 2 + len(cut)
    call = partial(editing.call, like=convolution)

    def matrix(source: Node) -> Node:
        rows = call(aten.reshape.default, source, [-1, depth])
        return call(aten.constant_pad_nd.default, rows, [0, -depth % VECTOR], 0.0) if depth % VECTOR else rows

    patches = call(aten.reshape.default, image, [-1, channels, *cut])
    patches = editing.arranged(patches, [0, *range(2, rank, 2), *range(1, rank, 2)])
    a, weights = matrix(editing.contiguous(patches)), editing.arranged(matrix(weight), [1, 0])
    return call(aten.addmm.default, bias, a, weights) if bias else call(aten.mm.default, a, weights)
