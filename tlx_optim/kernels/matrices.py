"""Stack weights as a matrix rule sees them, and run its operations along axes on the stack."""

import math
from collections.abc import Sequence
from typing import Any

from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.code import Node
from tlx_optim.ir.programs import Batching
from tlx_optim.layers.layout import inverse_axes


def batch_shape(backend: Any, batching: Batching, count: int) -> tuple[int, ...]:
    """The two axes before those that the rule sees: the weights, and each one's equal parts."""
    shape = (count * batching.view.members, batching.view.cuts)
    return () if shape == (1, 1) and backend.matrices.drops_batch_of_one else shape


def batched(backend: Any, batching: Batching, position: int, tensors: Sequence[Tensor]) -> Tensor:
    """Stack one input of several weights, in the shape (*batch, *the shape that the rule sees)."""
    matrices, view, own = backend.matrices, batching.view, batching.own_shapes[position]
    x = backend.math.stack(tensors) if len(tensors) > 1 else tensors[0]
    if own is None and view.is_transposed:
        x = matrices.reshape(x, (len(tensors), *view.model_shape))
        x = matrices.transpose(x, (0, *(axis + 1 for axis in view.axes)))
    batch = batch_shape(backend, batching, len(tensors))
    return matrices.reshape(x, (*batch, *(view.shape if own is None else own)))


def unbatched(
    backend: Any, batching: Batching, position: int, x: Tensor, count: int
) -> Sequence[Tensor]:
    """The inverse of `batched`."""
    matrices, view, own = backend.matrices, batching.view, batching.own_shapes[position]
    shape = view.model_shape if own is None else view.slot_shape(own)
    if own is None and view.is_transposed:
        x = matrices.reshape(x, (count, *view.transposed_shape))
        x = matrices.transpose(x, (0, *(axis + 1 for axis in inverse_axes(view.axes))))
    if count == 1:
        return [matrices.reshape(x, shape)]
    return matrices.unstack(matrices.reshape(x, (count, *shape)))


def on_axes(backend: Any, node: Node, args: Sequence[Tensor], batch: tuple[int, ...]) -> Tensor:
    matrices, x = backend.matrices, args[0]
    shape = backend.shape(x)
    if node.op == "matmul":
        return matrices.matmul(*args)
    if node.op == "product_sum":
        return matrices.product_sum(*args)
    if node.op == "reshape":
        return matrices.reshape(x, (*batch, *node.axes))
    if node.op == "rows":
        return matrices.slice(x, len(batch), *node.axes)
    if node.op == "join":
        return matrices.concat(args, len(batch))
    if node.op == "transpose":
        return matrices.transpose(x, (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2))
    # A clip's norm also runs over the axis of the parts, which a batch of one may lack.
    axes = [len(shape) + axis for axis in node.axes if -axis <= len(shape)]
    if node.op == "mean" and matrices.has_accurate_mean:
        return matrices.mean(x, axes)
    # Some frameworks add float32 values one by one, and a square may overflow.
    dtype, wide = backend.dtype(x), backend.widest_dtype(x)
    x = backend.cast(x, wide)
    if node.op == "mean":
        return backend.cast(matrices.mean(x, axes), dtype)
    count = backend.scalar(math.prod(shape[axis] for axis in axes), wide, x)
    return backend.cast(backend.math.sqrt(matrices.mean(x * x, axes) * count), dtype)
