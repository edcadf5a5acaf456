"""Run the passes of a program over weights in host memory."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.ir.blocks import TOP_CODES
from tlx_optim.ir.code import GRADIENT, Code, compute_dtype
from tlx_optim.ir.passes import GRADIENT_NORM, measuring_change, per_tensor_values, split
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
from tlx_optim.kernels.cpu.compiler import compiled
from tlx_optim.kernels.cpu.source import SMALL_SCALE, Loop
from tlx_optim.kernels.cpu.threads import run_on_threads
from tlx_optim.kernels.cpu.tiled_source import TiledLoop

# Work is cut at fixed places, so that sums come out the same on any number of threads.
_CHUNK_VALUES = 1 << 17
# A thread that gets fewer values than this costs more to wake than it saves.
_VALUES_PER_THREAD = 1 << 18

NO_TABLE = np.empty((0, 0))


@lru_cache(maxsize=256)
def _passes(code: Code, dtypes: tuple[str, ...], order: float = 2) -> list[tuple[Loop, Any]]:
    parts = [part for part in split(code) if part.norms or code is not GRADIENT_NORM]
    kind = Loop if TOP_CODES.keys().isdisjoint(dtypes) else TiledLoop
    loops = [kind(code, part, dtypes, order) for part in parts]
    return [(loop, compiled(loop.source())) for loop in loops]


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
        dtype = self.backend.dtype(tensors[0])
        ((loop, function),) = _passes(GRADIENT_NORM, (compute_dtype(dtype), dtype), order)
        self._addresses[GRADIENT] = addresses_of(self.backend, tensors)
        return self._norms(loop, function, NO_TABLE, NO_TABLE)[0]

    def joint_norm(self, grads: Grads, order: float, earlier: Any) -> float:
        return combine_norms([*self.norms(grads, order).tolist(), float(earlier or 0)], order)

    def _take(self, grads: Grads, scalars: Sequence[Scalars]) -> np.ndarray:
        """Note where this step's gradients are, and return its table of scalars."""
        self._addresses[GRADIENT] = addresses_of(self.backend, grads)
        return np.array(scalars, np.float64)

    def _table(
        self, nodes: Sequence[int], numbers: np.ndarray, global_norm: Any, known: dict[int, Any]
    ) -> np.ndarray:
        """A row for each of `nodes`, which hold a number for each tensor."""

        def leaf(index: int) -> Any:
            node = self.code.nodes[index]
            if node.op == "global_norm":
                return np.float64(float(global_norm))
            return numbers[self._cohort_numbers, node.position]

        table = np.empty((len(nodes), len(self.weights)))
        if nodes:
            with np.errstate(all="ignore"):
                rows = per_tensor_values(np, self.code, nodes, known, leaf)
            for row, values in zip(table, rows):
                row[:] = values
        return table

    def _launch(self, function: Any, work: Any, scalars: Any, per_tensor: Any, sums: Any) -> Write:
        arguments = self._addresses, work, scalars, per_tensor, sums, np.zeros(1, np.int64)
        if self._useful_threads < 2:
            return partial(function, *arguments)
        threads = min(self._useful_threads, self.backend.thread_count())
        return partial(run_on_threads, function, arguments, threads)

    def _norms(self, loop: Loop, function: Any, scalars: Any, per_tensor: Any) -> Any:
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
        rule, clip, dtype, *_ = self.case
        program = update_program(rule, clip, dtype, simplify=False, with_change=True)
        self.code, self._measures = measuring_change(program.code), True
        return True

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._passes = _passes(self.code, self.case.input_dtypes)

    def prepare(self, grads: Grads, scalars: Sequence[Scalars], global_norm: Any) -> Write:
        numbers, known = self._take(grads, scalars), dict[int, Any]()
        for loop, function in self._passes:
            table = self._table(loop.part.per_tensor, numbers, global_norm, known)
            if loop.part.norms:
                known.update(zip(loop.part.norms, self._norms(loop, function, numbers, table)))
        if self._measures:
            self.change_norms = known[len(self.code.nodes) - 1]
        self.backend.mark_written(self.weights)
        return keeping_alive(grads, self._launch(function, self._chunks, numbers, table, NO_TABLE))
