"""Paddle tensors as weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import paddle

from tlx_optim.backends import strides
from tlx_optim.backends.base import Backend, attributes, math_of
from tlx_optim.backends.model import ModelTensor
from tlx_optim.backends.paddle import autograd, compiled, layers
from tlx_optim.backends.paddle.native import PaddleOps
from tlx_optim.backends.paddle.replicas import Replicas
from tlx_optim.kernels.interpreter import Rows

T = TypeVar("T")

_HAS_DEVICES = (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or bool(paddle.device.get_all_custom_device_type())
)
_serial_numbers = itertools.count()
_Tensor, _Value = paddle.Tensor, paddle.pir.Value


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


class PaddleBackend(Replicas):
    name = "paddle"
    math = math_of(paddle)
    native_ops = PaddleOps
    has_addresses = True

    def version(self) -> str:
        return paddle.__version__

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, _Tensor) or (isinstance(value, _Value) and compiled.is_tracing())

    def dtype(self, tensor: Any) -> str:
        return _dtype_name(tensor.dtype)

    def shape(self, tensor: Any) -> tuple[Any, ...]:
        # The shape of selected rows is that of their values; they do not tell their height.
        return (None, *tensor.shape[1:]) if self.is_sparse(tensor) else tuple(tensor.shape)

    def device(self, tensor: Any) -> str:
        return str(tensor.place).removeprefix("Place(").removesuffix(")")

    def to_numpy(self, tensor: Any) -> np.ndarray:
        widened = tensor.astype("float32") if self.dtype(tensor) == "bfloat16" else tensor
        return np.asarray(widened.numpy(), order="C")

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return paddle.to_tensor(
            np.asarray(array, order="C"), place=None if like is None else like.place
        )

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Any:
        weight = self.cast(self.from_numpy(array), dtype or array.dtype.name)
        weight.stop_gradient = False
        return weight

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor if self.dtype(tensor) == dtype else tensor.astype(dtype)

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def assign(self, target: Any, value: Any) -> None:
        frozen = target.stop_gradient
        paddle.assign(value, target)
        target.stop_gradient = frozen

    def full_like(self, weight: Any, value: float, dtype: str) -> Any:
        return self.variable(np.full(self.shape(weight), value, dtype), weight)

    def updating(self) -> AbstractContextManager[Any]:
        return paddle.no_grad()

    def is_trainable(self, tensor: Any) -> bool:
        return not tensor.stop_gradient and tensor.is_leaf

    def weight_fault(self, tensor: Any) -> str | None:
        if not tensor.is_leaf:
            return "is the result of an operation, not a leaf tensor, so an update would be lost"
        if not (tensor.is_dense() or tensor.is_dist()):
            return "is not a dense tensor"
        return strides.SELF_OVERLAP if strides.is_broadcast(tensor.shape, tensor.strides) else None

    def gradient_fault(self, grad: Any, weight: Any) -> str | None:
        if grad.is_sparse():
            return "is a paddle.sparse tensor: call to_dense() on it"
        if 0 not in grad.shape and not grad._is_initialized():
            return "has been cleared"
        return super().gradient_fault(grad, weight)

    def fingerprint(self, weights: Sequence[Any], grads: Sequence[Any]) -> Any:
        dense = all(map(_Tensor.is_dense, grads))
        return (
            attributes(grads, "shape", "dtype")
            if dense
            else [(self.shape(g), g.dtype) for g in grads],
            # The slowest of these to read, and of no use in a build that has only the CPU.
            _HAS_DEVICES and [str(grad.place) for grad in grads],
            list(map(_Tensor.is_contiguous, (*weights, *grads))),
            attributes(weights, "shape", "dtype", "stop_gradient"),
            self.addresses(weights),
        )

    def is_model(self, value: Any) -> bool:
        return layers.is_model(value)

    def describe(self, model: Any) -> list[ModelTensor]:
        return layers.describe(model)

    def irregularity(self, weight: Any) -> str | None:
        if weight.is_dist():
            return "the weight is a distributed tensor"
        return None if weight.is_contiguous() else "the weight is not contiguous"

    def align(self, tensor: Any, weight: Any) -> Any:
        if self.device(tensor) != self.device(weight):
            tensor = tensor._copy_to(weight.place, True)
        # `contiguous()` would change the caller's tensor.
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous()

    def addresses(self, tensors: Sequence[Any]) -> list[int]:
        return list(map(_Tensor.data_ptr, tensors))

    def extent(self, tensor: Any) -> tuple[int, int] | None:
        if not tensor.is_dense():
            return None
        item = tensor.element_size()
        steps = [step * item for step in tensor.strides]
        return strides.extent(tensor.data_ptr(), tensor.shape, steps, item)

    def mark_written(self, weights: Sequence[Any]) -> None:
        for weight in weights:
            weight._bump_inplace_version()

    def is_sparse(self, grad: Any) -> bool:
        return grad.is_selected_rows()

    def rows(self, grad: Any) -> Rows:
        indices, places = np.unique(np.array(grad.rows(), np.int64), return_inverse=True)
        values = grad._get_tensor_from_selected_rows()
        return Rows(self.from_numpy(indices, values), self._summed(values, places, len(indices)))

    def densify(self, grad: Any, weight: Any) -> Any:
        values = grad._get_tensor_from_selected_rows()
        return self._summed(values, np.array(grad.rows(), np.int64), weight.shape[0])

    def _summed(self, values: Any, places: np.ndarray, height: int) -> Any:
        zeros = paddle.zeros([height, *values.shape[1:]], values.dtype, device=values.place)
        return paddle.index_add_(zeros, self.from_numpy(places, values), 0, values)

    def take_rows(self, tensor: Any, indices: Any) -> Any:
        return paddle.gather(tensor, indices)

    def put_rows(self, target: Any, indices: Any, values: Any) -> None:
        paddle.scatter_(target, indices, values)

    def gradients_enabled(self) -> AbstractContextManager[Any]:
        return paddle.enable_grad()

    def gradients(
        self,
        loss: Any,
        weights: Sequence[Any],
        scale: Any = None,
        totals: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        with paddle.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            scaled = value if scale is None else value * scale
        return value, autograd.backward(
            self, scaled, weights, totals, keep_graph=not callable(loss)
        )

    def add_gradients(self, a: Any, b: Any) -> Any:
        return paddle.add_n([a, b])

    def unscale(self, grad: Any, scale: Any, dtype: str) -> Any:
        if self.is_sparse(grad):
            return paddle.scale(grad, 1 / scale)
        return super().unscale(grad, scale, dtype)

    def edit_grad_attributes(
        self, hook: Callable[[], None], weights: Sequence[Any], grads: Sequence[Any]
    ) -> list[Any]:
        def set_all(values: Sequence[Any]) -> None:
            for weight, value in zip(weights, values):
                weight.clear_gradient(False)
                if value is not None:
                    weight.grad = self.cast(value, self.dtype(weight))

        def copies() -> list[Any]:
            return [None if weight.grad is None else weight.grad.clone() for weight in weights]

        # A gradient may be the very `.grad` that is about to be cleared.
        saved, grads = copies(), [grad.clone() for grad in grads]
        try:
            set_all(grads)
            hook()
            return copies()
        finally:
            set_all(saved)

    def trace(self) -> Hashable | None:
        return compiled.current_program()

    def graph_ops(self) -> Backend:
        if not compiled.is_tracing():
            return self
        from tlx_optim.backends.paddle.compiled_graph import ProgramOps

        return ProgramOps()

    def eagerly(self, action: Callable[[], T]) -> T:
        return compiled.eagerly(action)

    def at_trace_end(self, check: Callable[[], None]) -> None:
        compiled.at_trace_end(check)

    def variable(self, array: np.ndarray, like: Any) -> Any:
        # A program finds tensors by name, and Paddle's own names start again inside `eagerly`.
        tensor = self.from_numpy(array, like)
        tensor.name = f"tlx_optim_{next(_serial_numbers)}"
        return tensor
