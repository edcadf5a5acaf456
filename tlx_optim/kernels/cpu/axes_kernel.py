"""Run a matrix rule of means and norms over weights in host memory.

One thread takes a whole weight through all its passes, which keeps a small one in the cache.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Grads, Scalars
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.programs import batching_of
from tlx_optim.kernels.base import Case, Operand, Unavailable, Write, keeping_alive
from tlx_optim.kernels.cpu.axes_source import AXES, Nest
from tlx_optim.kernels.cpu.compiler import compiled
from tlx_optim.kernels.cpu.kernel import NO_TABLE, HostKernel


class AxesKernel(HostKernel):
    description = "a Numba kernel with sums along axes"

    def __init__(self, backend: Backend, case: Case) -> None:
        super().__init__(backend, case)
        if case.has_blocks:
            raise Unavailable("a generated kernel of a matrix rule has no 8-bit slots")
        batching: Any = batching_of(case.update, case.dtype)
        self._nest = Nest(self.code, batching, case.input_dtypes)
        if not case.row_major:
            raise Unavailable("the weight does not lie in memory in the order of its axes")

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        nest, self._function = self._nest, compiled(self._nest.source)
        sizes = np.array([_sizes(each.batching) for each in operands], np.int64)
        spans = [[axis in nest.spans[index] for axis in AXES] for index in nest.reductions]
        lengths = np.where(np.reshape(spans, (-1, len(AXES))), sizes[:, None], 1).prod(axis=2)
        self._sums = np.empty(lengths.sum())
        starts = lengths.cumsum().reshape(lengths.shape) - lengths
        sums = self._sums.ctypes.data + self._sums.itemsize * starts
        tasks = np.column_stack([np.arange(len(sizes)), self._cohort_numbers, sizes, sums])
        # The largest first, so that the threads finish together.
        self._tasks = np.ascontiguousarray(tasks[np.argsort(-sizes.prod(axis=1), kind="stable")])

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        numbers = self._numbers_for(self.code, grads, scalars)
        table = self._table(self.code, self._nest.numbers, numbers, {})
        self.backend.mark_written(self.weights)
        launch = self._launch(self._function, self._tasks, numbers, table, NO_TABLE)
        return keeping_alive(grads, launch)


def _sizes(batching: Any) -> tuple[int, ...]:
    shape = (1,) + batching.view.shape
    return batching.view.members, batching.view.cuts, math.prod(shape[:-2]), *shape[-2:]
