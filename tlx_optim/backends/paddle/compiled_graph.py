"""The operations of a program that `to_static(full_graph=True)` is building."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder
from paddle.pir import Value
from paddle.pir.core import _convert_into_value

from tlx_optim.backends.paddle.backend import PaddleBackend
from tlx_optim.backends.paddle.replicas import refuse_gradients_in_graph


class ProgramOps(PaddleBackend):
    """Weights and slots are eager tensors here too. All else is a `Value` of the program."""

    _has_written = False

    def outside_graph(self, weight: Any) -> Any:
        # In a layer's own method, Paddle swaps each parameter for its value in the program.
        if isinstance(weight, Value) and weight.persistable:
            for tensors in _global_parameter_recorder.params_dict.values():
                for tensor in tensors:
                    if tensor.name == weight.name:
                        return tensor
        return weight

    def device(self, tensor: Any) -> str:
        return "the program"

    def is_sparse(self, grad: Any) -> bool:
        return False

    def is_trainable(self, tensor: Any) -> bool:
        return not isinstance(tensor, Value) and super().is_trainable(tensor)

    def weight_fault(self, tensor: Any) -> str | None:
        if isinstance(tensor, Value):
            return (
                "is an argument or a result of the compiled function, so an update would be lost. "
                "Use the weight without passing it to the function."
            )
        return super().weight_fault(tensor)

    def gradient_fault(self, grad: Any, weight: Any) -> str | None:
        if isinstance(grad, Value) and grad.is_selected_row_type():
            return "is sparse, which full_graph=True cannot apply: leave full_graph out"
        return None

    def read(self, tensor: Any) -> Any:
        return _convert_into_value(tensor)

    def cast(self, tensor: Any, dtype: str) -> Any:
        return super().cast(self.read(tensor), dtype)

    def copy(self, tensor: Any) -> Any:
        return paddle.assign(self.read(tensor))

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        if array.ndim == 0:
            return paddle.full([], array.item(), array.dtype.name)
        return paddle.assign(array)

    def assign(self, target: Any, value: Any) -> None:
        if not self._has_written:
            _detach_results()
            self._has_written = True
        super().assign(self.read(target), value)

    def gradients(
        self,
        loss: Any,
        weights: Sequence[Any],
        scale: Any = None,
        totals: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        refuse_gradients_in_graph()
        with paddle.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            if value.stop_gradient:
                return value, [None] * len(weights)
            scaled = value if scale is None else value * self.cast(scale, self.dtype(value))
            grads = paddle.static.gradients(scaled, list(map(self.read, weights)))
        return value, self.added_to(totals, grads)


def _detach_results() -> None:
    """Else Paddle differentiates the whole step once more, which many operations do not allow."""
    for operation in paddle.static.default_main_program().global_block().ops:
        if operation.num_operands():
            for result in operation.results():
                if result.initialized():
                    result.stop_gradient = True
