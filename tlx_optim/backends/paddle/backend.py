"""Paddle tensors as weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import paddle

from tlx_optim.backends import strides
from tlx_optim.backends.paddle import private
from tlx_optim.backends.paddle.autograd import PaddleAutodiff, PaddleReplicas
from tlx_optim.backends.paddle.compiled_graph import PaddleTracer
from tlx_optim.backends.paddle.kernels import PaddleKernels
from tlx_optim.backends.paddle.matrices import PaddleMatrices
from tlx_optim.backends.paddle.models import PaddleModels
from tlx_optim.common.aliases import Gradient, Grads, Tensor, Weight, Weights
from tlx_optim.interface.backend import Rows, math_of
from tlx_optim.ir.operations import nearest_bfloat16

_Tensor, _Value = paddle.Tensor, paddle.pir.Value


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


_HAS_DEVICES = (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or bool(paddle.device.get_all_custom_device_type())
)
_SHAPE, _DTYPE, _FROZEN = map(attrgetter, ("shape", "dtype", "stop_gradient"))


class PaddleBackend(PaddleAutodiff, PaddleReplicas, PaddleTracer):
    name = "paddle"
    math = math_of(paddle)
    has_addresses = True

    def __init__(self) -> None:
        self.kernels = PaddleKernels(self)
        self.matrices = PaddleMatrices(self)
        self.models = PaddleModels(self)

    def version(self) -> str:
        return paddle.__version__

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, _Tensor) or (
            isinstance(value, _Value) and private.is_building_program()
        )

    def dtype(self, tensor: Tensor) -> str:
        return _dtype_name(tensor.dtype)

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        # The shape of selected rows is that of their values; they do not tell their height.
        rows = isinstance(tensor, _Tensor) and tensor.is_selected_rows()
        return (None, *tensor.shape[1:]) if rows else tuple(tensor.shape)

    def device(self, tensor: Tensor) -> str:
        return str(tensor.place).removeprefix("Place(").removesuffix(")")

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        widened = tensor.astype("float32") if self.dtype(tensor) == "bfloat16" else tensor
        return np.asarray(widened.numpy(), order="C")

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        place = None if like is None else like.place
        return paddle.to_tensor(np.asarray(array, order="C"), place=place)

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        weight = self.cast(self.from_numpy(array), dtype or array.dtype.name)
        weight.stop_gradient = False
        return weight

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if self.dtype(tensor) == dtype else tensor.astype(dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def assign(self, target: Tensor, value: Tensor) -> None:
        frozen = target.stop_gradient
        paddle.assign(value, target)
        target.stop_gradient = frozen

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        if dtype == "bfloat16":  # Paddle takes uint16 for its bits.
            bits = nearest_bfloat16(int(np.float32(value).view(np.uint32)))
            return self.full(self.shape(weight), bits, "uint16", weight)
        return self.full(self.shape(weight), value, dtype, weight)

    def updating(self) -> AbstractContextManager[object]:
        return paddle.no_grad()

    def is_trainable(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient and tensor.is_leaf

    def weight_fault(self, tensor: Tensor) -> str | None:
        if not tensor.is_leaf:
            return "is the result of an operation, not a leaf tensor, so an update would be lost"
        if not (tensor.is_dense() or tensor.is_dist()):
            return "is not a dense tensor"
        if 0 not in tensor.shape and tensor.is_dense() and not private.has_memory(tensor):
            return "has had its storage freed"
        return strides.self_overlap(tensor.shape, tensor.strides)

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        if grad.is_sparse():
            return "is a paddle.sparse tensor: call to_dense() on it"
        if 0 not in grad.shape and not private.has_memory(grad):
            return "has been cleared"
        return super().gradient_fault(grad, weight)

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        # The rows of a sparse gradient may vary, and one that is cleared keeps its shape.
        dense = all(map(_Tensor.is_dense, grads))
        tensors = [*weights, *grads] if dense else weights
        return (
            [*map(_SHAPE, tensors), *map(_DTYPE, tensors), *map(_Tensor.is_contiguous, tensors)],
            [*map(_Tensor.data_ptr, weights), *map(_FROZEN, weights)],
            [*map(private.has_memory, grads)],
            dense or list(map(self._traits, grads)),
            # The slowest of these to read, and of no use in a build that has only the CPU.
            _HAS_DEVICES and [str(grad.place) for grad in grads],
        )

    def _traits(self, grad: Gradient) -> Any:
        kind = (grad.is_contiguous(),) if grad.is_dense() else grad.is_sparse()
        return self.shape(grad), grad.dtype, kind

    def irregularity(self, weight: Weight) -> str | None:
        if weight.is_dist():
            return "the weight is a distributed tensor"
        return None if weight.is_contiguous() else "the weight is not contiguous"

    def is_row_major(self, weight: Weight) -> bool:
        return weight.is_contiguous()

    def align(self, tensor: Tensor, weight: Weight) -> Tensor:
        if self.device(tensor) != self.device(weight):
            tensor = private.copy_to(tensor, weight.place)
        # `contiguous()` would change the caller's tensor.
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous()

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(_Tensor.data_ptr, tensors))

    def extent(self, tensor: Tensor) -> tuple[int, int] | None:
        if not tensor.is_dense():
            return None
        item = tensor.element_size()
        steps = [step * item for step in tensor.strides]
        return strides.extent(tensor.data_ptr(), tensor.shape, steps, item)

    def has_views(self, tensor: Tensor) -> bool:
        return isinstance(tensor, _Tensor) and tensor.is_dense() and tensor.is_contiguous()

    def flattened(self, tensor: Tensor) -> Tensor:
        return self.slice_rows(tensor, 0, tensor.shape[0]).flatten_()

    def slice_rows(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        return private.view_of_rows(tensor, start, stop)

    def mark_written(self, weights: Weights) -> None:
        for weight in weights:
            private.mark_written(weight)

    def is_sparse(self, grad: Gradient) -> bool:
        return grad.is_selected_rows()

    def sparse_rows(self, grad: Gradient) -> Rows:
        indices, places = np.unique(np.array(grad.rows(), np.int64), return_inverse=True)
        values = private.values_of_rows(grad)
        summed = self._summed(values, places, len(indices))
        return Rows(self.from_numpy(indices, values), summed)

    def densify(self, grad: Gradient, weight: Weight) -> Tensor:
        values = private.values_of_rows(grad)
        return self._summed(values, np.array(grad.rows(), np.int64), weight.shape[0])

    def _summed(self, values: Tensor, places: np.ndarray, height: int) -> Tensor:
        zeros = paddle.zeros([height, *values.shape[1:]], values.dtype, device=values.place)
        return paddle.index_add_(zeros, self.from_numpy(places, values), 0, values)

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return paddle.gather(tensor, indices)

    def put_rows(self, target: Tensor, indices: Tensor, values: Tensor) -> None:
        paddle.scatter_(target, indices, values)
