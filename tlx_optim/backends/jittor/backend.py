"""Jittor variables as weights."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import jittor as jt
import numpy as np

from tlx_optim.backends.base import math_of
from tlx_optim.backends.jittor import autograd, generated, layers
from tlx_optim.backends.jittor.replicas import Replicas
from tlx_optim.backends.jittor.variables import constant, exactly, flat, replace
from tlx_optim.backends.model import ModelTensor
from tlx_optim.kernels.base import Case, Offer, Unavailable
from tlx_optim.kernels.code import GRADIENT, WEIGHT, Code
from tlx_optim.kernels.interpreter import evaluate, shared_values

_TRAITS = attrgetter("shape", "dtype")


@exactly()
def _where(condition: Any, a: Any, b: Any) -> Any:
    shape = np.broadcast_shapes(*(tuple(each.shape) for each in (condition, a, b)))
    return jt.ternary(
        *(
            each if tuple(each.shape) == shape else each.broadcast(shape)
            for each in (condition, a, b)
        )
    )


# Jittor's own pass on a NaN only from the left.
@exactly()
def _maximum(a: Any, b: Any) -> Any:
    return _where(b != b, b, jt.maximum(a, b))


@exactly()
def _minimum(a: Any, b: Any) -> Any:
    return _where(b != b, b, jt.minimum(a, b))


class JittorBackend(Replicas):
    name = "jittor"
    math = math_of(jt, where=_where, maximum=_maximum, minimum=_minimum)

    def __init__(self) -> None:
        if int(np.__version__.partition(".")[0]) >= 2:
            raise RuntimeError(
                f"Jittor {jt.__version__} silently computes wrong values under NumPy "
                f"{np.__version__}. Give it an environment of its own: pip install jittor 'numpy<2'"
            )

    def version(self) -> str:
        return jt.__version__

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jt.Var)

    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype)

    def device(self, tensor: Any) -> str:
        # One flag decides for all variables: Jittor moves them as it needs to.
        return "cuda" if jt.flags.use_cuda else "cpu"

    def to_numpy(self, tensor: Any) -> np.ndarray:
        widened = self.cast(tensor, "float32") if self.dtype(tensor) == "bfloat16" else tensor
        return widened.numpy()

    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        return constant(array)

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Any:
        return self.cast(constant(array), dtype or array.dtype.name).start_grad().sync()

    def cast(self, tensor: Any, dtype: str) -> Any:
        if self.dtype(tensor) == dtype:
            return tensor
        values = flat(tensor)
        if dtype == "bfloat16" and not jt.flags.use_cuda:
            values = generated.round_to_bfloat16(values)
        return values.cast(dtype).reshape(tensor.shape)

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()

    def assign(self, target: Any, value: Any) -> None:
        replace(target, value)
        target.sync()

    def updating(self) -> AbstractContextManager[Any]:
        # Automatic mixed precision would lower the dtype of the update too.
        return jt.no_grad(amp_reg=0)

    def is_trainable(self, tensor: Any) -> bool:
        return not tensor.is_stop_grad()

    def fingerprint(self, weights: Sequence[Any], grads: Sequence[Any]) -> Any:
        traits = [(tuple(shape), str(dtype)) for shape, dtype in map(_TRAITS, (*weights, *grads))]
        return traits, list(map(jt.Var.is_stop_grad, weights)), jt.flags.use_cuda

    def is_model(self, value: Any) -> bool:
        return layers.is_model(value)

    def describe(self, model: Any) -> list[ModelTensor]:
        return layers.describe(model)

    def gradients_enabled(self) -> AbstractContextManager[Any]:
        return jt.enable_grad()

    def gradients(
        self,
        loss: Any,
        weights: Sequence[Any],
        scale: Any = None,
        totals: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        with jt.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            scaled = value if scale is None else value * scale
            # The caller who holds the loss may differentiate it again.
            grads = autograd.gradients(scaled, weights, keep_graph=not callable(loss))
        # Computed now, or else each accumulated batch would add its graph to the queue.
        jt.sync([value, *(grad for grad in grads if grad is not None)])
        grads = self.added_to(totals, self._agreed(grads, weights))
        return value, grads

    def add_gradients(self, a: Any, b: Any) -> Any:
        with self.updating():
            return (flat(a) + flat(b)).reshape(a.shape).sync()

    def unscale(self, grad: Any, scale: Any, dtype: str) -> Any:
        return super().unscale(flat(grad), scale, dtype).reshape(grad.shape)

    def norm(self, tensor: Any, order: float = 2) -> Any:
        if jt.flags.use_cuda or not tensor.numel():
            return super().norm(tensor, order)
        return generated.norm(tensor, order)

    def generated_kernel(self, case: Case) -> Offer:
        if case.device != "cpu":
            raise Unavailable(f"there is no generator for jittor on {case.device}")
        return Offer("a jt.code kernel", generated.CodeKernel)

    def execute(
        self, code: Code, columns: Sequence[Sequence[Any]], scalars: Sequence[Any], global_norm: Any
    ) -> list[Any]:
        rows = list(zip(*columns))
        with exactly():
            shared = shared_values(self, code, scalars, global_norm, columns[WEIGHT][0])
            outcomes = [evaluate(self, code, shared, list(map(flat, inputs))) for inputs in rows]
        grads, written = [], []
        for inputs, results in zip(rows, outcomes):
            grad = inputs[GRADIENT]
            grads.append(results.pop(GRADIENT, grad).reshape(grad.shape))
            for position, index in code.outputs:
                if position != GRADIENT:
                    value = self.cast(results[position], self.dtype(inputs[position]))
                    # A slot that keeps the gradient must not share the caller's memory.
                    is_input = code.nodes[index].op == "input"
                    replace(inputs[position], self.copy(value) if is_input else value)
                    written.append(inputs[position])
        jt.sync(written)
        return grads
