"""Data parallelism under `mpirun`, with Jittor's own collectives.

Jittor may run queued operations in any order, so each collective is finished before the next is
made: the ranks then meet in the same one. They take no half precision.
"""

import jittor as jt
import numpy as np

from tlx_optim.backends.jittor.variables import constant, flat
from tlx_optim.common.aliases import Gradient, Tensor, Weights
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.code import compute_dtype

_DEFAULT_SYNC_ITER = 10000


class JittorReplicas(Backend):
    broadcasts_weights = True

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        if not jt.in_mpi:
            return grads
        jt.sync(grads)
        return [
            self._widened(grad).mpi_all_reduce("mean").reshape(grad.shape).sync() for grad in grads
        ]

    def after_update(self, weights: Weights, iterations: int, sync_iter: int | None) -> None:
        # The first update too, as in Jittor: ranks that drew different weights rely on it.
        if jt.in_mpi and (iterations == 1 or iterations % (sync_iter or _DEFAULT_SYNC_ITER) == 0):
            for weight in weights:
                first = self._widened(weight).mpi_broadcast(0)
                self.assign(weight, self.cast(first, self.dtype(weight)))

    def is_chief(self) -> bool:
        return not jt.in_mpi or jt.rank == 0

    def barrier(self) -> None:
        if jt.in_mpi:
            jt.mpi.mpi_barrier()

    def with_all_ranks_weights(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        """`grads`, with zeros for weights that only other ranks used, so that all lists match."""
        if not jt.in_mpi:
            return grads
        used = constant(np.array([grad is not None for grad in grads], np.float32))
        return [
            jt.zeros_like(weight).stop_grad() if grad is None and users else grad
            for grad, weight, users in zip(grads, weights, used.mpi_all_reduce("add").numpy())
        ]

    def _widened(self, tensor: Tensor) -> Tensor:
        return self.cast(flat(tensor), compute_dtype(self.dtype(tensor)))
