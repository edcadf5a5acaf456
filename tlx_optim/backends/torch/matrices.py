"""Matrix rules on torch's tensors, and on DTensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tlx_optim.backends.torch import private, shards
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.matrices import Matrices
from tlx_optim.kernels.stacked import Stack


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = like.device.type
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


class TorchMatrices(Matrices):
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        with _without_autocast(a):
            return a @ b

    def product_sum(self, a: Tensor, b: Tensor, c: Tensor, beta: float, alpha: float = 1) -> Tensor:
        if a.shape[:-2] != b.shape[:-2] or c.shape != (*a.shape[:-1], b.shape[-1]):
            return super().product_sum(a, b, c, beta, alpha)
        with _without_autocast(a):
            stacks = (x.flatten(0, -3) for x in (c, a, b))
            return torch.baddbmm(*stacks, beta=beta, alpha=alpha).view(c.shape)

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.permute(tuple(axes))

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.mean(tuple(axes), keepdim=True)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.unbind()

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(tensors), axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.view(getattr(torch, dtype))

    def row_maxima(self, matrix: Tensor) -> Tensor:
        return matrix.amax(1)

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return torch.nn.functional.pad(vector, (0, count))


class TorchStack(Stack):
    def store(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        private.foreach_copy_(list(targets), list(values))


class GatheredStack(Stack):
    """Every rank computes on the whole tensors, and keeps its own shard of each result."""

    note = ", on whole tensors gathered from the ranks"

    def fetch(self, tensor: Tensor) -> Tensor:
        if not shards.is_sharded(tensor):
            return tensor
        return shards.gathered(tensor).to(shards.local(tensor).device)

    def store(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for target, value in zip(targets, values):
            if shards.is_sharded(target):
                shards.write(target, value.contiguous())
            else:
                target.copy_(value)
