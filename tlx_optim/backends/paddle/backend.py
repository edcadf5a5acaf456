"""Paddle tensors as weights."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import paddle

from tlx_optim.backends.paddle import private
from tlx_optim.backends.paddle.autograd import PaddleAutodiff
from tlx_optim.backends.paddle.compiled_graph import PaddleTracer
from tlx_optim.backends.paddle.matrices import PaddleMatrices
from tlx_optim.backends.paddle.memory import PaddleMemory
from tlx_optim.backends.paddle.models import PaddleModels
from tlx_optim.backends.paddle.native import PaddleKernels
from tlx_optim.backends.paddle.replicas import PaddleReplicas
from tlx_optim.common.aliases import Tensor, Weight
from tlx_optim.interface.backend import math_of
from tlx_optim.ir.operations import nearest_bfloat16

_Tensor, _Value = paddle.Tensor, paddle.pir.Value


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


class PaddleBackend(PaddleAutodiff, PaddleMemory, PaddleReplicas, PaddleTracer):
    name = "paddle"
    math = math_of(paddle)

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
