"""A matrix rule's operations on torch's tensors."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from tlx_optim.backends.torch import private
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.matrices import ROW_MULTIPLE, Matrices

#: Squares that underflow in float32 add nothing that matters to a larger norm.
_LEAST_SAFE_NORM = 1e-12


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    device = like.device.type
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


class TorchMatrices(Matrices):
    # On a CPU, a product of batches copies each slice first, and one of matrices does not.
    drops_batch_of_one = has_half_products = True

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        with _without_autocast(a):
            return a @ b

    def product_sum(
        self, a: Tensor, b: Tensor, c: Tensor | None, beta: float, alpha: float
    ) -> Tensor:
        batch = a.shape[:-2]
        # With beta=0, addmm would drop a NaN of c.
        if batch != b.shape[:-2] or (alpha != 1 if c is None else beta == 0):
            return super().product_sum(a, b, c, beta, alpha)
        if c is None:
            return self.matmul(a, b)
        with _without_autocast(a):
            if not batch:
                return torch.addmm(c, a, b, beta=beta, alpha=alpha)
            stacks = (x.flatten(0, -3) for x in (c, a, b))
            return torch.baddbmm(*stacks, beta=beta, alpha=alpha).view(c.shape)

    def add_identity(self, x: Tensor, factor: float) -> Tensor:
        result = x.clone()
        diagonal = result.diagonal(0, -2, -1)
        diagonal.copy_(self._scaled(1, diagonal) + factor)
        return result

    def has_fast_bfloat16(self, like: Tensor) -> bool:
        if like.device.type == "cuda":
            return torch.cuda.get_device_capability(like.device) >= (8, 0)
        return like.device.type != "cpu" or private.cpu_has_bfloat16()

    def mirrored(self, blocks: Sequence[Tensor]) -> Tensor:
        """The same as the default, with fewer copies."""
        size = blocks[0].shape[-1]
        result = blocks[0].new_empty((*blocks[0].shape[:-2], size, size))
        for block in blocks:
            height, start = block.shape[-2], size - block.shape[-1]
            result[..., start : start + height, start:] = block
            if start + height < size:
                # A few rows at a time stay in the cache, which halves the time of the transpose.
                strips = block[..., height:].unflatten(-2, (-1, ROW_MULTIPLE)).mT.contiguous()
                below = result[..., start + height :, start : start + height]
                below.unflatten(-1, (-1, ROW_MULTIPLE)).copy_(strips.transpose(-3, -2))
        return result

    def swapped(self, x: Tensor) -> Tensor:
        return x.mT

    def norm(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        wide = getattr(torch, self.backend.widest_dtype(x))
        norm = partial(torch.linalg.vector_norm, keepdim=True)
        if x.device.type == "cpu" and not torch.compiler.is_compiling():
            # Widening copies the tensor, so it is done only if a square may have left the range.
            result = norm(norm(x, dim=axes[-1]), dim=tuple(axes), dtype=wide)
            if all(_LEAST_SAFE_NORM < each < math.inf for each in result.flatten().tolist()):
                return result
        return norm(x, dim=tuple(axes), dtype=wide)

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
