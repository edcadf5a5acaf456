"""A matrix rule's operations on TensorFlow's tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from tlx_optim.backends.tensorflow import private
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.matrices import Matrices


class TensorFlowMatrices(Matrices):
    has_half_products = True
    transpose, reshape, unstack = map(staticmethod, (tf.transpose, tf.reshape, tf.unstack))

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype != tf.float32 or not _may_round_factors():
            return a @ b
        return _float32_product(tuple(a.shape), tuple(b.shape))(a, b)

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.reduce_mean(tensor, axes, keepdims=True)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(list(tensors), axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return tf.bitcast(tensor, dtype)

    def row_maxima(self, matrix: Tensor) -> Tensor:
        return tf.reduce_max(matrix, 1)

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return tf.pad(vector, [[0, count]])


def _may_round_factors() -> bool:
    """By default a float32 product has TF32 factors on NVIDIA's GPUs, and bfloat16 on a TPU."""
    devices = {device.device_type for device in tf.config.list_logical_devices()}
    return "TPU" in devices or ("GPU" in devices and tf.test.is_built_with_cuda())


@cache
def _float32_product(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> Any:
    """TensorFlow's switch for TF32 holds for the whole process. XLA has one for each product."""
    batch = tuple(tf.broadcast_static_shape(*map(tf.TensorShape, (a_shape[:-2], b_shape[:-2]))))
    matmul = private.exact_matmul(len(batch))

    def product(a: Tensor, b: Tensor) -> Tensor:
        a, b = (tf.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        return matmul(a, b)

    return tf.function(product, autograph=False, jit_compile=True)
