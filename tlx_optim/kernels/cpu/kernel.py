"""Run the passes of a program over weights in host memory."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.ir.blocks import TOP_CODES
from tlx_optim.ir.code import GRADIENT, Code, compute_dtype
from tlx_optim.ir.passes import GRADIENT_NORM, Pass, measuring, per_tensor_values, split
from tlx_optim.ir.programs import update_program
from tlx_optim.kernels.base import (
    Operand,
    ProgramKernel,
    Write,
    addresses_of,
    cohort_numbers,
    combine_norms,
    keeping_alive,
)
from tlx_optim.kernels.cpu.compiler import Compiled, compiled
from tlx_optim.kernels.cpu.source import SMALL_SCALE, Loop
from tlx_optim.kernels.cpu.threads import run_on_threads
from tlx_optim.kernels.cpu.tiled_source import TiledLoop

# Work is cut at fixed places, so that sums come out the same on any number of threads.
_CHUNK_VALUES = 1 << 17
# A thread that gets fewer values than this costs more to wake than it saves.
_VALUES_PER_THREAD = 1 << 18

NO_TABLE = np.empty((0, 0))


@lru_cache(maxsize=256)
def _compiled(
    code: Code, part: Pass, dtypes: tuple[str, ...], order: float
) -> tuple[Loop, Compiled]:
    kind = Loop if TOP_CODES.keys().isdisjoint(dtypes) else TiledLoop
    loop = kind(code, part, dtypes, order)
    return loop, compiled(loop.source())


@lru_cache(maxsize=256)
def _passes(code: Code, dtypes: tuple[str, ...]) -> list[tuple[Loop, Compiled]]:
    return [_compiled(code, part, dtypes, 2) for part in split(code)]


class HostKernel(ProgramKernel):
    """Holds the addresses of the weights and slots, which the plan confirms on every step."""

    simplify = False
    takes_norms = True

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        sizes = np.array([each.size for each in operands], np.int64)
        self._cohort_numbers = cohort_numbers(cohorts)
        counts = -(-sizes // _CHUNK_VALUES)
        self._first_chunks = np.cumsum(counts) - counts
        tensors = np.repeat(np.arange(len(sizes)), counts)
        starts = (np.arange(len(tensors)) - self._first_chunks[tensors]) * _CHUNK_VALUES
        ends = np.minimum(starts + _CHUNK_VALUES, sizes[tensors])
        self._chunks = np.column_stack([tensors, starts, ends, self._cohort_numbers[tensors]])
        self._useful_threads = int(sizes.sum()) // _VALUES_PER_THREAD
        addresses = np.array([each.addresses for each in operands], np.int64).T
        self._addresses = np.ascontiguousarray(addresses[[0, *range(len(addresses))]])

    def norms(self, tensors: Sequence[Tensor], order: float) -> np.ndarray:
        return self._measure(GRADIENT_NORM, tensors, (), order)[0]

    def joint_norms(
        self, code: Code, grads: Grads, scalars: Sequence[Scalars], order: float, earlier: Scalars
    ) -> list[float]:
        rows = self._measure(code, grads, scalars, order).tolist()
        return [combine_norms([*row, float(x or 0)], order) for row, x in zip(rows, earlier)]

    def _measure(
        self, code: Code, grads: Grads, scalars: Sequence[Scalars], order: float
    ) -> np.ndarray:
        """Returns a row for each norm of `code`, with a column for each weight."""
        if code is GRADIENT_NORM:  # It may be given the weights, and reads no slot.
            dtype = self.backend.dtype(grads[0])
            dtypes: tuple[str, ...] = compute_dtype(dtype), dtype
        else:
            dtypes = self.case.input_dtypes
        loop, function = _compiled(code, split(code)[0], dtypes, order)
        numbers = self._numbers_for(code, grads, scalars)
        return self._norms(
            loop, function, numbers, self._table(code, loop.part.per_tensor, numbers, {})
        )

    def _numbers_for(self, code: Code, grads: Grads, scalars: Sequence[Scalars]) -> np.ndarray:
        """Notes where this step's gradients are, and returns its table of scalars."""
        self._addresses[GRADIENT] = addresses_of(self.backend, grads)
        if code.device_scalars:
            scalars = [list(map(float, row)) for row in scalars]
        return np.array(scalars, np.float64) if scalars else NO_TABLE

    def _table(
        self, code: Code, nodes: Sequence[int], numbers: np.ndarray, known: dict[int, np.ndarray]
    ) -> np.ndarray:
        """Returns a row for each of `nodes`, which hold a number for each tensor."""

        def leaf(index: int) -> np.ndarray:
            return numbers[self._cohort_numbers, code.nodes[index].position]

        table = np.empty((len(nodes), len(self.weights)))
        if nodes:
            with np.errstate(all="ignore"):
                rows = per_tensor_values(np, code, nodes, known, leaf)
            for row, values in zip(table, rows):
                row[:] = values
        return table

    def _launch(
        self,
        function: Compiled,
        work: np.ndarray,
        scalars: np.ndarray,
        per_tensor: np.ndarray,
        sums: np.ndarray,
    ) -> Write:
        arguments = self._addresses, work, scalars, per_tensor, sums, np.zeros(1, np.int64)
        if self._useful_threads < 2:
            return partial(function, *arguments)
        threads = min(self._useful_threads, self.backend.thread_count())
        return partial(run_on_threads, function, arguments, threads)

    def _norms(
        self, loop: Loop, function: Compiled, scalars: np.ndarray, per_tensor: np.ndarray
    ) -> np.ndarray:
        """Run a measuring pass. The result has a row for each norm and a column for each tensor."""
        sums = np.empty((len(self._chunks), len(loop.part.norms) * loop.sums_per_norm))
        self._launch(function, self._chunks, scalars, per_tensor, sums)()
        combine = np.maximum if loop.order == math.inf else np.add
        with np.errstate(all="ignore"):
            totals = combine.reduceat(sums, self._first_chunks).T
            if loop.order != 2:
                return totals
            roots = np.sqrt(totals)
            if loop.sums_per_norm == 1:
                return roots
            return np.where(np.isinf(roots[::2]), roots[1::2] / SMALL_SCALE, roots[::2])


class NumbaKernel(HostKernel):
    description = "a Numba kernel"
    _measures = False

    def measure_changes(self) -> bool:
        update, clip, dtype, *_ = self.case
        program = update_program(update, clip, dtype, simplify=False, with_change=True)
        self.code, self._measures = measuring(program.code, (GRADIENT,)), True
        return True

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._passes = _passes(self.code, self.case.input_dtypes)

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        numbers, known = self._numbers_for(self.code, grads, scalars), dict[int, np.ndarray]()
        for loop, function in self._passes:
            table = self._table(self.code, loop.part.per_tensor, numbers, known)
            if loop.part.norms:
                known.update(zip(loop.part.norms, self._norms(loop, function, numbers, table)))
        if self._measures:
            self.change_norms = known[len(self.code.nodes) - 1]
        self.backend.mark_written(self.weights)
        return keeping_alive(grads, self._launch(function, self._chunks, numbers, table, NO_TABLE))
