"""Data parallelism. DDP and FSDP2 average the gradients themselves, in the backward pass."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from tlx_optim.backends.torch import shards
from tlx_optim.common.aliases import Gradient, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import BLOCK

_AVAILABLE = dist.is_available()


def in_group() -> bool:
    """Whether this process has joined a process group. Without one there is no DDP or DTensor."""
    return _AVAILABLE and dist.is_initialized()


def any_sharded(tensors: Sequence[Tensor]) -> bool:
    return in_group() and any(map(shards.is_sharded, tensors))


class TorchReplicas(Backend):
    def accelerators(self) -> list[str]:
        cuda = range(torch.cuda.device_count())
        found = [f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in cuda]
        return found + ["mps"] * torch.backends.mps.is_available()

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        # Tensor parallelism leaves the gradients of replicated weights as partial sums.
        if not any_sharded(grads):
            return grads
        placed = list(map(shards.placed_like, grads, weights))
        return grads if all(new is old for new, old in zip(placed, grads)) else placed

    def is_sharded(self, weight: Weight) -> bool:
        return shards.is_sharded(weight)

    def cuts_blocks(self, weight: Weight) -> bool:
        """The answer ignores the number of ranks, so that a checkpoint loads at any number."""
        if not shards.is_sharded(weight):
            return False
        by_rows = all(x.is_replicate() or getattr(x, "dim", None) == 0 for x in weight.placements)
        return not by_rows or math.prod(weight.shape[1:]) % BLOCK != 0

    def sharded_scales(self, scales: Tensor, weight: Weight) -> Tensor:
        """They get a row for each row of the weight, so that both are cut at the same places."""
        from torch.distributed.tensor import empty

        shape = weight.shape[0], math.prod(weight.shape[1:]) // BLOCK
        layout = {"device_mesh": weight.device_mesh, "placements": weight.placements}
        with torch.inference_mode(False):
            sharded = empty(shape, dtype=scales.dtype, **layout).to(weight.device)
            shards.write(sharded, scales)
        return sharded

    def may_hold_back_gradients(self, weights: Weights) -> bool:
        return any_sharded(weights)

    def is_chief(self) -> bool:
        return not in_group() or dist.get_rank() == 0

    def barrier(self) -> None:
        if in_group():
            dist.barrier()
