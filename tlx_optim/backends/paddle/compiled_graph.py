"""The operations of a program that `to_static(full_graph=True)` is building."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle.pir import Value

from tlx_optim.backends.float_bits import reinterpreted
from tlx_optim.backends.paddle import private
from tlx_optim.backends.paddle.autograd import PaddleReplicas, refuse_gradients_in_graph
from tlx_optim.backends.paddle.matrices import PaddleMatrices
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Param, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend, GraphBackend, math_of

T = TypeVar("T")

_serial_numbers = itertools.count()
#: Programs, each with a check for when it is complete.
_final_checks: list[tuple[Any, Callable[[], None]]] = []


class PaddleTracer(Backend):
    def trace(self) -> Hashable | None:
        program = paddle.static.default_main_program() if private.is_building_program() else None
        while _final_checks and _final_checks[0][0] is not program:
            _final_checks.pop(0)[1]()
        return None if program is None else id(program)

    def graph_ops(self) -> Backend:
        return ProgramOps(self) if private.is_building_program() else self

    def outside_graph(self, weight: Weight) -> Param:
        # In a layer's own method, Paddle swaps each parameter for its value in the program.
        if isinstance(weight, Value) and weight.persistable:
            for tensor in private.tensors_in_programs():
                if tensor.name == weight.name:
                    return tensor
        return weight

    def eagerly(self, action: Callable[[], T]) -> T:
        waiting = _final_checks[:]
        _final_checks.clear()
        try:
            with private.outside_program():
                return action()
        finally:
            _final_checks[:] = waiting

    def at_trace_end(self, check: Callable[[], None]) -> None:
        # Paddle does not tell when a program is complete, so the optimizer's next call finds out.
        _final_checks.append((paddle.static.default_main_program(), check))

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        # A program finds tensors by name, and Paddle's own names start again inside `eagerly`.
        tensor = self.from_numpy(array, like)
        tensor.name = f"tlx_optim_{next(_serial_numbers)}"
        return tensor


class _ProgramMatrices(PaddleMatrices):
    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        # A program refuses to assign to a tensor that has had a view taken.
        return super().reshape(self.backend.copy(tensor) if tensor.persistable else tensor, shape)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return reinterpreted(self.backend, tensor, dtype, paddle.log, paddle.take)


class ProgramOps(PaddleReplicas, GraphBackend):
    """Weights and slots are eager tensors here too. All else is a `Value` of the program."""

    name = "paddle"
    math = math_of(paddle)

    def __init__(self, eager: Backend) -> None:
        super().__init__(eager)
        self.matrices = _ProgramMatrices(self)
        self._has_written = False

    def is_trainable(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, Value) and super().is_trainable(tensor)

    def updating(self) -> AbstractContextManager[object]:
        return paddle.no_grad()

    def read(self, tensor: Tensor) -> Tensor:
        return private.as_program_value(tensor)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return self.eager.cast(self.read(tensor), dtype)

    def copy(self, tensor: Tensor) -> Tensor:
        return paddle.assign(self.read(tensor))

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        if array.ndim == 0:
            return paddle.full([], array.item(), array.dtype.name)
        return paddle.assign(array)

    def assign(self, target: Tensor, value: Tensor) -> None:
        if not self._has_written:
            _detach_results()
            self._has_written = True
        self.eager.assign(self.read(target), value)

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        refuse_gradients_in_graph()
        with paddle.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            if value.stop_gradient:
                return value, [None] * len(weights)
            dtype = self.dtype(value)
            scaled = value if scale is None else value * self.cast(scale, dtype)
            grads = paddle.static.gradients(scaled, list(map(self.read, weights)))
        return value, self.added_to(totals, grads)

    def weight_fault(self, tensor: Tensor) -> str | None:
        if isinstance(tensor, Value):
            return (
                "is an argument or a result of the compiled function, so an update would be lost. "
                "Use the weight without passing it to the function."
            )
        return super().weight_fault(tensor)

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        if isinstance(grad, Value) and grad.is_selected_row_type():
            return "is sparse, which full_graph=True cannot apply: leave full_graph out"
        return None


def _detach_results() -> None:
    """Stop Paddle from differentiating the whole step again, which many operations refuse."""
    for operation in paddle.static.default_main_program().global_block().ops:
        if operation.num_operands():
            for result in operation.results():
                if result.initialized():
                    result.stop_gradient = True
