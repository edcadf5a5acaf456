"""A matrix rule's operations, on Paddle's tensors and on the values of its programs."""

from collections.abc import Sequence

import paddle

from tlx_optim.aliases import Tensor
from tlx_optim.backends.parts import Matrices


class PaddleMatrices(Matrices):
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        with paddle.amp.auto_cast(False):
            return paddle.matmul(a, b)

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return paddle.transpose(tensor, list(axes))

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return paddle.reshape(tensor, list(shape))

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return paddle.mean(tensor, list(axes), keepdim=True)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return paddle.unstack(tensor)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return paddle.view(tensor, dtype)

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return paddle.nn.functional.pad(vector, [0, count])
