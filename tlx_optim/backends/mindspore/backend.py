"""MindSpore parameters as weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, ops

from tlx_optim.backends import strides
from tlx_optim.backends.base import Backend, attributes, math_of
from tlx_optim.backends.mindspore import compiled, layers, private
from tlx_optim.backends.mindspore.native import ApplyOps
from tlx_optim.backends.mindspore.replicas import Replicas
from tlx_optim.backends.model import ModelTensor


class MindSporeBackend(Replicas):
    name = "mindspore"
    # MindSpore's maximum and minimum drop a NaN that comes first.
    math = math_of(
        ops,
        maximum=lambda a, b: ops.where(a != a, a, ops.maximum(a, b)),
        minimum=lambda a, b: ops.where(a != a, a, ops.minimum(a, b)),
        max=ops.amax,
    )
    native_ops = ApplyOps
    has_addresses = True
    #: The lists of weights whose memory was written since the last recording began.
    _written: dict[int, Sequence[Any]] | None = None

    def __init__(self) -> None:
        # Under NumPy 2 the first operation of a process can fail, and later ones work.
        with contextlib.suppress(SystemError):
            Tensor([0.0]) + 1

    def version(self) -> str:
        return mindspore.__version__

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype).lower()

    def device(self, tensor: Any) -> str:
        # A tensor moves to the accelerator only when it is first used there.
        return (tensor.device if self._target == "CPU" else self._target).lower()

    @property
    def _target(self) -> str:
        return mindspore.get_context("device_target")

    def widest_dtype(self, like: Any) -> str:
        return "float32" if self.device(like).startswith("ascend") else "float64"

    def to_numpy(self, tensor: Any) -> np.ndarray:
        with self.updating():
            widened = self.cast(tensor, "float32") if self.dtype(tensor) == "bfloat16" else tensor
            return np.array(widened.asnumpy(), order="C")

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return Tensor.from_numpy(np.array(array, order="C"))

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Any:
        weight = Parameter(self.from_numpy(array))
        if dtype is not None and dtype != array.dtype.name:
            # Under NumPy 2, Parameter() cannot take a bfloat16 tensor.
            weight.assign_value(self.cast(self.from_numpy(array), dtype))
        return weight

    def cast(self, tensor: Any, dtype: str) -> Any:
        return (
            tensor if self.dtype(tensor) == dtype else ops.cast(tensor, getattr(mindspore, dtype))
        )

    def assign(self, target: Any, value: Any) -> None:
        # `set_data` would leave compiled functions on the old buffer. Assign has no bfloat16.
        if self.dtype(target) == "bfloat16" or not target.is_contiguous():
            target.copy_(value)
        elif 0 not in target.shape:
            ops.assign(target, value)

    def full_like(self, weight: Any, value: float, dtype: str) -> Any:
        return self.variable(np.full(weight.shape, value, dtype), weight)

    def updating(self) -> AbstractContextManager[Any]:
        return private.recording(False)

    def is_trainable(self, tensor: Any) -> bool:
        return isinstance(tensor, Parameter) and tensor.requires_grad

    def weight_fault(self, tensor: Any) -> str | None:
        return None if isinstance(tensor, Parameter) else "is a plain Tensor, not a Parameter"

    def gradient_fault(self, grad: Any, weight: Any) -> str | None:
        # Tensors move to an accelerator lazily, so a gradient need not be there yet.
        return super().gradient_fault(grad, weight) if self.device(weight) == "cpu" else None

    def fingerprint(self, weights: Sequence[Any], grads: Sequence[Any]) -> Any:
        return (
            attributes(weights, "shape", "dtype", "requires_grad"),
            attributes(grads, "shape", "dtype", "device"),
            [tensor.is_contiguous() for tensor in (*weights, *grads)],
            self.addresses(weights),
        )

    def is_model(self, value: Any) -> bool:
        return layers.is_model(value)

    def describe(self, model: Any) -> list[ModelTensor]:
        return layers.describe(model)

    def irregularity(self, weight: Any) -> str | None:
        return None if weight.is_contiguous() else "the weight is not contiguous"

    def align(self, tensor: Any, weight: Any) -> Any:
        return tensor if tensor.is_contiguous() else tensor.contiguous()

    def addresses(self, tensors: Sequence[Any]) -> list[int]:
        private.wait()
        return [tensor.data_ptr() for tensor in tensors]

    def extent(self, tensor: Any) -> tuple[int, int] | None:
        steps = [step * tensor.itemsize for step in tensor.stride()]
        return strides.extent(self.addresses([tensor])[0], tensor.shape, steps, tensor.itemsize)

    def thread_count(self) -> int:
        return max(1, mindspore.get_context("runtime_num_threads") or super().thread_count())

    def mark_written(self, weights: Sequence[Any]) -> None:
        if self._written is not None:
            self._written[id(weights)] = weights

    def _bump_versions(self) -> None:
        """Only a copy bumps a version, and that costs more than the update. So it waits until a
        loss that was recorded before the update is differentiated after it.
        """
        with self.updating():
            while self._written:
                for weight in self._written.popitem()[1]:
                    weight.copy_(weight)

    def recording(self) -> AbstractContextManager[Any]:
        self._written = {}
        return private.recording()

    def gradients(
        self,
        loss: Any,
        weights: Sequence[Any],
        scale: Any = None,
        totals: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        if not callable(loss):
            self._bump_versions()
        try:
            return self._gradients(loss, weights, scale, totals)
        except RuntimeError as error:
            if "top_cell" not in str(error):
                raise
            raise RuntimeError(
                "MindSpore differentiates a cell with recompute() only in its own "
                "value_and_grad: use that, and pass its gradients to apply_gradients()"
            ) from error

    def _gradients(
        self, loss: Any, weights: Sequence[Any], scale: Any, totals: Sequence[Any] | None
    ) -> tuple[Any, list[Any]]:
        with private.recording():
            value = self.check_loss(loss() if callable(loss) else loss)
        if not private.was_recorded(value):
            return value, [None] * len(weights)
        seed = None if scale is None else ops.full(value.shape, scale, dtype=value.dtype)
        grads = private.backward(value, weights, seed, keep_graph=not callable(loss))
        return value, self.added_to(totals, grads)

    def trace(self) -> Hashable | None:
        return compiled.current_writer()

    def graph_ops(self) -> Backend:
        return compiled.current_writer() or self

    def at_trace_end(self, check: Callable[[], None]) -> None:
        compiled.current_writer().final_checks.append(check)

    def variable(self, array: np.ndarray, like: Any) -> Any:
        return Parameter(self.from_numpy(array), requires_grad=False)
