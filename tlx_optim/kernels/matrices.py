"""Stack weights as a matrix rule sees them, and run its operations along axes on the stack."""

from collections.abc import Sequence
from typing import Any

from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.matrices import ROW_MULTIPLE
from tlx_optim.ir.code import HALF_DTYPES, AxesOptions, Node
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


def on_axes(
    backend: Any, node: Node, args: Sequence[Tensor], batch: tuple[int, ...], dtype: str
) -> Tensor:
    """The value of one of the operations `ON_AXES`. `dtype` is the compute dtype."""
    matrices, x, options = backend.matrices, args[0], node.options
    if node.op == "matmul":
        return _product(backend, options, dtype, *args)
    if node.op == "add_identity":
        return _rounded(backend, matrices.add_identity(x, options.beta), options.dtype, dtype)
    if node.op == "cast":
        return _rounded(backend, x, options.dtype, dtype)
    if node.op == "reshape":
        return matrices.reshape(x, (*batch, *node.axes))
    if node.op == "rows":
        return matrices.slice(x, len(batch), *node.axes)
    if node.op == "join":
        return matrices.concat(args, len(batch))
    if node.op == "transpose":
        return matrices.swapped(x)
    # A clip's norm also runs over the axis of the parts, which a batch of one may lack.
    rank = len(backend.shape(x))
    axes = [rank + axis for axis in node.axes if -axis <= rank]
    if node.op == "norm_over":
        return backend.cast(matrices.norm(x, axes), dtype)
    if matrices.has_accurate_mean:
        return matrices.mean(x, axes)
    # Some frameworks add float32 values one by one.
    return backend.cast(matrices.mean(backend.cast(x, backend.widest_dtype(x)), axes), dtype)


def _rounded(backend: Any, x: Tensor, wanted: str | None, dtype: str) -> Tensor:
    """`x` as `Ops.cast` gives it for `wanted`, in a rule that computes in `dtype`."""
    found = backend.dtype(x)
    if found == (wanted or dtype) or (found, wanted) == ("bfloat16", "auto"):
        return x
    if wanted == "auto":
        is_faster = dtype == "float32" and backend.matrices.has_fast_bfloat16(x)
        wanted = "bfloat16" if is_faster else None
    if wanted in HALF_DTYPES and not backend.matrices.has_half_products:
        return backend.round_to(backend.cast(x, "float32"), wanted)
    return backend.cast(x, wanted or dtype)


def _product(
    backend: Any, options: AxesOptions, dtype: str, a: Tensor, b: Tensor, c: Tensor = None
) -> Tensor:
    matrices, (*batch, size, _) = backend.matrices, backend.shape(a)
    rows, columns = len(batch), len(batch) + 1

    def product(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        result = matrices.product_sum(a, b, c, options.beta, options.alpha)
        return _rounded(backend, result, options.dtype, dtype)

    count = matrices.symmetric_blocks(a, size) if options.is_symmetric else 1
    if count < 2:
        return product(a, b, c)
    # Each block of rows is multiplied from the diagonal on. Four blocks take 5/8 of the arithmetic.
    height, blocks = -(-size // (count * ROW_MULTIPLE)) * ROW_MULTIPLE, []
    for start in range(0, size, height):
        down, across = (rows, start, min(start + height, size)), (columns, start, size)
        added = None if c is None else matrices.slice(matrices.slice(c, *down), *across)
        blocks.append(product(matrices.slice(a, *down), matrices.slice(b, *across), added))
    return matrices.mirrored(blocks)
