"""A matrix rule's operations, on Paddle's tensors and on the values of its programs."""

import os
from collections.abc import Sequence

import paddle

from tlx_optim.common import versions
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.matrices import Matrices


def _defaults_to_tf32() -> bool:
    """Before 3.3, Paddle rounds the factors of a float32 product to TF32 on a GPU."""
    return (
        paddle.is_compiled_with_cuda()
        and not versions.is_at_least("paddle", "3.3")
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )


class PaddleMatrices(Matrices):
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        with paddle.amp.auto_cast(False):
            if _defaults_to_tf32():
                return paddle.matmul(a.astype("float64"), b.astype("float64")).astype(a.dtype)
            return paddle.matmul(a, b)

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return paddle.transpose(tensor, list(axes))

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return paddle.reshape(tensor, list(shape))

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return paddle.mean(tensor, list(axes), keepdim=True)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return paddle.unstack(tensor)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(list(tensors), axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return paddle.view(tensor, dtype)

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return paddle.nn.functional.pad(vector, [0, count])
