"""Data parallelism. `paddle.DataParallel` averages the gradients itself, in the backward pass."""

import paddle
import paddle.distributed as dist

from tlx_optim.common.aliases import Gradient, Weight, Weights
from tlx_optim.interface.backend import Backend


def in_group() -> bool:
    """Whether `init_parallel_env` has joined this process to others."""
    return dist.is_initialized()


def refuse_gradients_in_graph() -> None:
    if in_group():
        raise RuntimeError(
            "DataParallel does not average gradients that are taken inside to_static. Compile the "
            "model alone, as in DataParallel(to_static(model)), and call the optimizer outside it."
        )


def _is_split(weight: Weight) -> bool:
    return weight.is_dist() or getattr(weight, "is_distributed", False)


class PaddleReplicas(Backend):
    def accelerators(self) -> list[str]:
        return [f"gpu:{index}" for index in range(paddle.device.cuda.device_count())]

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        if in_group() and any(map(_is_split, weights)):
            raise ValueError(
                "a weight is split across ranks, by fleet or by auto parallel. On Paddle, "
                "tlx_optim supports paddle.DataParallel, where each rank has whole weights."
            )
        return grads

    def is_chief(self) -> bool:
        return not in_group() or dist.get_rank() == 0

    def barrier(self) -> None:
        if in_group():
            dist.barrier()
