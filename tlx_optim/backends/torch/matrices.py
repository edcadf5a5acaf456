"""Matrix rules on torch's tensors, and on DTensors."""

from collections.abc import Sequence

import torch

from tlx_optim.aliases import Tensor
from tlx_optim.backends.parts import Matrices
from tlx_optim.backends.torch import shards
from tlx_optim.kernels.stacked import Stack


class TorchMatrices(Matrices):
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(a.device.type):
            return a @ b
        with torch.autocast(a.device.type, enabled=False):
            return a @ b

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.permute(tuple(axes))

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.mean(tuple(axes), keepdim=True)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.unbind()


class TorchStack(Stack):
    def store(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        torch._foreach_copy_(list(targets), list(values))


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
