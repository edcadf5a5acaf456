"""Run the passes of a program over weights in host memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tlx_optim.kernels.base import Job, Offer, ProgramKernel, combine_norms
from tlx_optim.kernels.code import GRADIENT, Code, Node, compute_dtype
from tlx_optim.kernels.cpu.compiler import compiled
from tlx_optim.kernels.cpu.source import SMALL_SCALE, Loop
from tlx_optim.kernels.cpu.threads import run_on_threads
from tlx_optim.kernels.passes import per_tensor_values, split

if TYPE_CHECKING:
    from tlx_optim.backends.base import Backend

# Work is cut at fixed places, so that sums come out the same on any number of threads.
_CHUNK_VALUES = 1 << 17
# A thread that gets fewer values than this costs more to wake than it saves.
_VALUES_PER_THREAD = 1 << 18

_NO_SCALARS, _NO_TABLE = np.empty(0), np.empty((0, 0))
_GRADIENT_NORM = Code((Node("input", (), True, GRADIENT), Node("norm", (0,))), ())


def offer(backend: Backend) -> Offer:
    return Offer("a Numba kernel", partial(NumbaKernel, backend), partial(GradientNorm, backend))


@lru_cache(maxsize=256)
def _function(loop: Loop) -> Any:
    return compiled(loop.source())


class _Memory:
    """The tensors of a job as a table of addresses, cut into chunks."""

    def __init__(self, backend: Backend, weights: Sequence[Any], inputs: int) -> None:
        sizes = [math.prod(backend.shape(weight)) for weight in weights]
        chunks = [
            (tensor, start, min(start + _CHUNK_VALUES, size))
            for tensor, size in enumerate(sizes)
            for start in range(0, size, _CHUNK_VALUES)
        ]
        self.addresses = np.zeros((inputs, len(weights)), np.int64)
        self._backend = backend
        self._chunks = np.array(chunks, np.int64)
        self._first_chunks = np.flatnonzero(self._chunks[:, 1] == 0)
        self._useful_threads = sum(sizes) // _VALUES_PER_THREAD

    def run(self, function: Any, scalars: Any, per_tensor: Any, sums: Any = _NO_TABLE) -> None:
        arguments = self.addresses, self._chunks, scalars, per_tensor, sums, np.zeros(1, np.int64)
        if self._useful_threads < 2:
            function(*arguments)
        else:
            threads = min(self._useful_threads, self._backend.thread_count())
            run_on_threads(function, arguments, threads)

    def norms(self, loop: Loop, function: Any, scalars: Any, per_tensor: Any) -> Any:
        """Run a measuring pass. The result has a row for each norm and a column for each tensor."""
        sums = np.empty((len(self._chunks), len(loop.part.norms) * loop.sums_per_norm))
        self.run(function, scalars, per_tensor, sums)
        combine = np.maximum if loop.order == math.inf else np.add
        totals = combine.reduceat(sums, self._first_chunks).T
        if loop.order != 2:
            return totals
        roots = np.sqrt(totals)
        if loop.sums_per_norm == 1:
            return roots
        return np.where(np.isinf(roots[::2]), roots[1::2] / SMALL_SCALE, roots[::2])


class NumbaKernel(ProgramKernel):
    """Holds the addresses of the weights and slots. The plan drops it when a weight's changes."""

    def __init__(self, backend: Backend, job: Job) -> None:
        super().__init__(job, simplify=False)
        code = self.code
        loops = [Loop(code, part, job.case.dtype, job.grad_dtype) for part in split(code)]
        self._passes = [(loop, _function(loop)) for loop in loops]
        self._backend = backend
        self._memory = _Memory(backend, job.weights, 2 + len(job.slots))
        for position, tensors in enumerate([job.weights, job.weights, *job.slots]):
            self._memory.addresses[position] = backend.addresses(tensors)

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        code, memory = self.code, self._memory
        memory.addresses[GRADIENT] = self._backend.addresses(grads)
        numbers = np.array(scalars, np.float64)
        known: dict[int, Any] = {}

        def leaf(index: int) -> Any:
            node = code.nodes[index]
            if node.op == "global_norm":
                return np.float64(float(global_norm))
            return numbers[node.position]

        with np.errstate(all="ignore"):
            for loop, function in self._passes:
                table = np.empty((len(loop.part.per_tensor), len(grads)))
                rows = per_tensor_values(np, code, loop.part.per_tensor, known, leaf)
                for row, values in zip(table, rows):
                    row[:] = values
                if loop.part.norms:
                    known.update(zip(loop.part.norms, memory.norms(loop, function, numbers, table)))
                else:
                    memory.run(function, numbers, table)
        self._backend.mark_written(self.job.weights)


class GradientNorm:
    """The norm of all the gradients of a job, in one pass that allocates next to nothing."""

    def __init__(self, backend: Backend, weights: Sequence[Any], grad_dtype: str) -> None:
        self._backend, self._dtype = backend, grad_dtype
        self._memory = _Memory(backend, weights, 2)

    def __call__(self, grads: Sequence[Any], order: float) -> float:
        part = split(_GRADIENT_NORM)[0]
        loop = Loop(_GRADIENT_NORM, part, compute_dtype(self._dtype), self._dtype, order)
        self._memory.addresses[GRADIENT] = self._backend.addresses(grads)
        with np.errstate(all="ignore"):
            norms = self._memory.norms(loop, _function(loop), _NO_SCALARS, _NO_TABLE)
        return combine_norms(norms[0].tolist(), order)
