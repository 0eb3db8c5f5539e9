"""Embeds an image's patches by a matrix product, where a model does so by a convolution and then transposes it.

The product writes tokens in rows, as the norms read them. cuDNN is also slow on so few channels.
"""

import math
from functools import partial
from typing import Any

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
    for convolution in graph.find_nodes(op="call_function", target=aten.convolution.default):
        if not _cuts_patches(*convolution.args):
            continue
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


def multiply_for_gradients(graph: Graph) -> None:
    """In a backward graph: the gradients of such a convolution's weight and bias."""
    for backward in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        gradient, image, weight, *_, (has_image_gradient, *_) = backward.args
        if has_image_gradient or not _cuts_patches(*backward.args[1:-1]) or not equal(value(gradient).stride(1), 1):
            continue
        results, call = list(backward.users), partial(editing.call, like=backward)
        with graph.inserting_before(backward):
            tokens = editing.arranged(gradient, [0, *range(2, value(gradient).ndim), 1])
            rows = call(aten.reshape.default, editing.contiguous(tokens), [-1, int(value(weight).shape[0])])
            for result in filter(readers, results):
                if operand(result, 1) == 1:
                    product = call(aten.mm.default, editing.arranged(rows, [1, 0]), _patches(image, weight, backward))
                    product = call(aten.slice.Tensor, product, 1, 0, int(math.prod(value(weight).shape[1:])))
                    total = call(aten.reshape.default, product, list(map(int, value(weight).shape)))
                else:
                    total = call(aten.sum.dim_IntList, rows, [0])
                editing.substitute([result], total)
        editing.erase_unused([backward, *results])


def _cuts_patches(image_node: Any, weight_node: Any, _: Any, *options: Any) -> bool:
    image, weight = value(image_node), value(weight_node)
    stride, padding, dilation, is_transposed, _, groups = options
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
    image, weight, bias = (operand(convolution, index) for index in range(3))
    a, weights = _patches(image, weight, convolution), editing.arranged(_matrix(weight, weight, convolution), [1, 0])
    call = partial(editing.call, like=convolution)
    return call(aten.addmm.default, bias, a, weights) if bias else call(aten.mm.default, a, weights)


def _patches(image: Node, weight: Node, like: Node) -> Node:
    """One in each row."""
    (channels, *sizes), patch = map(int, value(image).shape[1:]), map(int, value(weight).shape[2:])
    cut = [each for size, step in zip(sizes, patch, strict=True) for each in (size // step, step)]
    patches, rank = editing.call(aten.reshape.default, image, [-1, channels, *cut], like=like), 2 + len(cut)
    return _matrix(editing.arranged(patches, [0, *range(2, rank, 2), *range(1, rank, 2)]), weight, like)


def _matrix(source: Node, weight: Node, like: Node) -> Node:
    """With rows as long as a patch, padded to whole vectors."""
    depth, call = int(math.prod(value(weight).shape[1:])), partial(editing.call, like=like)
    rows = call(
        aten.reshape.default, source if is_row_major(value(source)) else editing.contiguous(source, like), [-1, depth]
    )
    return call(aten.constant_pad_nd.default, rows, [0, -depth % VECTOR], 0.0) if depth % VECTOR else rows
