"""Data parallelism. MindSpore's backward pass reduces nothing, so the optimizer does."""

import math
import zlib
from collections.abc import Sequence

import mindspore
import numpy as np
from mindspore import ops
from mindspore.communication import GlobalComm, get_group_size, get_rank

from tlx_optim.common.aliases import Gradient, Weights
from tlx_optim.interface.backend import Backend


def _in_group() -> bool:
    return GlobalComm.INITED and get_group_size() > 1


class MindSporeReplicas(Backend):
    def accelerators(self) -> list[str]:
        target = mindspore.get_context("device_target").lower()
        return [] if target == "cpu" else [target]

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        if not _in_group():
            return grads
        mode = mindspore.get_auto_parallel_context("parallel_mode")
        if mode == "stand_alone":
            return grads
        if mode != "data_parallel" or any(weight.layerwise_parallel for weight in weights):
            cause = "a layerwise_parallel weight" if mode == "data_parallel" else f"{mode!r}"
            raise RuntimeError(
                f'tlx_optim supports parallel_mode="data_parallel" with whole weights, not {cause}'
            )
        return self._all_reduce(grads, weights)

    def is_chief(self) -> bool:
        return not _in_group() or get_rank() == 0

    def barrier(self) -> None:
        # MindSpore has no barrier on the CPU, but no rank has this result before all have called.
        if _in_group():
            self._from_every_rank([0])

    def _all_reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        """Sum all gradients in one collective, in float32, as MindSpore's own reducer does."""
        self._check_agreement(weights)
        sizes = {place: math.prod(grad.shape) for place, grad in enumerate(grads)}
        sizes = {place: size for place, size in sizes.items() if size}
        if not sizes:
            return grads
        flat = ops.cat([self.cast(grads[place], "float32").reshape(-1) for place in sizes])
        total = ops.AllReduce(ops.ReduceOp.SUM, GlobalComm.WORLD_COMM_GROUP)(flat)
        if mindspore.get_auto_parallel_context("gradients_mean"):
            total = total / get_group_size()
        parts = dict(zip(sizes, ops.split(total, list(sizes.values()))))
        return [
            parts[place].reshape(grad.shape) if place in parts else grad
            for place, grad in enumerate(grads)
        ]

    def _check_agreement(self, weights: Weights) -> None:
        """Raise unless all ranks have these weights. The all-reduce would hang, or mix them up."""
        digest = zlib.crc32(repr([(weight.name, weight.shape) for weight in weights]).encode())
        digests = self._from_every_rank(divmod(digest, 1 << 16))
        if (digests != digests[0]).any():
            raise ValueError(
                "the ranks have gradients for different weights, so they cannot be summed. "
                "Pass zeros for a weight that only some ranks use."
            )

    def _from_every_rank(self, values: Sequence[int]) -> np.ndarray:
        own = self.from_numpy(np.array([values], np.float32))
        return self.to_numpy(ops.AllGather(GlobalComm.WORLD_COMM_GROUP)(own))
