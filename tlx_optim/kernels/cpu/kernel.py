"""Run the passes of a program over weights in host memory."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from struct import Struct
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Grads, Scalars, Tensor
from tlx_optim.common.signals import uninterrupted
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import TOP_CODES
from tlx_optim.ir.code import GRADIENT, Code, compute_dtype
from tlx_optim.ir.passes import GRADIENT_NORM, Pass, measuring, per_tensor_values, split
from tlx_optim.ir.programs import batching_of, update_program
from tlx_optim.kernels.base import (
    Case,
    Operand,
    ProgramKernel,
    Unavailable,
    Write,
    addresses_of,
    cohort_numbers,
    combine_norms,
    keeping_alive,
)
from tlx_optim.kernels.cpu.axes_source import AXES, Nest
from tlx_optim.kernels.cpu.compiler import Compiled, compiled
from tlx_optim.kernels.cpu.source import SMALL_SCALE, Loop
from tlx_optim.kernels.cpu.tiled_source import TiledLoop

# Work is cut at fixed places, so that sums come out the same on any number of threads.
_CHUNK_VALUES = 1 << 17
# A thread that gets fewer values than this costs more to wake than it saves.
_VALUES_PER_THREAD = 1 << 18

_NO_TABLE = np.empty((0, 0))
_NO_WORK_TAKEN = np.zeros(1, np.int64)


def _filler(array: np.ndarray) -> Callable[..., None]:
    """Returns a function that writes its arguments into `array`.

    A backward pass leaves the caches cold, and NumPy's far longer code is then much slower.
    """
    return partial(Struct(f"{array.size}{array.dtype.char}").pack_into, array.data, 0)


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
        self._gradients_at: object = None
        self._note_gradients = _filler(self._addresses[GRADIENT])
        #: By its shape: a table of scalars, and the function that fills it.
        self._scalars: dict[tuple[int, int], tuple[np.ndarray, Callable[..., None]]] = {}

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
        numbers = self._numbers_for(grads, scalars)
        return self._norms(
            loop, function, numbers, self._table(code, loop.part.per_tensor, numbers, {})
        )

    def _numbers_for(self, grads: Grads, scalars: Sequence[Scalars]) -> np.ndarray:
        """Notes where the gradients are, and returns the scalars. Both hold until the next call."""
        addresses = addresses_of(self.backend, grads)
        if addresses is not self._gradients_at:
            self._note_gradients(*addresses)
            self._gradients_at = addresses
        if not scalars:
            return _NO_TABLE
        shape = len(scalars), len(scalars[0])
        if shape not in self._scalars:
            table = np.empty(shape)
            self._scalars[shape] = table, _filler(table)
        table, fill = self._scalars[shape]
        fill(*scalars[0] if len(scalars) == 1 else chain.from_iterable(scalars))
        return table

    def _table(
        self, code: Code, nodes: Sequence[int], numbers: np.ndarray, known: dict[int, np.ndarray]
    ) -> np.ndarray:
        """Returns a row for each of `nodes`, which hold a number for each tensor."""
        if not nodes:
            return _NO_TABLE

        def leaf(index: int) -> np.ndarray:
            return numbers[self._cohort_numbers, code.nodes[index].position]

        table = np.empty((len(nodes), len(self.weights)))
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
        arguments = self._addresses, work, scalars, per_tensor, sums, _NO_WORK_TAKEN.copy()
        if self._useful_threads < 2:
            return partial(function, *arguments)
        threads = min(self._useful_threads, self.backend.thread_count())
        return partial(_run_on_threads, function, arguments, threads)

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
        numbers = self._numbers_for(grads, scalars)
        loop, function = self._passes[-1]
        table = self._measured(numbers) if self.code.norms or loop.part.per_tensor else _NO_TABLE
        self.backend.mark_written(self.weights)
        return keeping_alive(grads, self._launch(function, self._chunks, numbers, table, _NO_TABLE))

    def _measured(self, numbers: np.ndarray) -> np.ndarray:
        """Runs the passes that take norms, and returns the last pass's numbers for each tensor."""
        known: dict[int, np.ndarray] = {}
        for loop, function in self._passes:
            table = self._table(self.code, loop.part.per_tensor, numbers, known)
            if loop.part.norms:
                known.update(zip(loop.part.norms, self._norms(loop, function, numbers, table)))
        if self._measures:
            self.change_norms = known[len(self.code.nodes) - 1]
        return table


class AxesKernel(HostKernel):
    """Runs a matrix rule of means and norms.

    One thread takes a whole weight through all its passes, which keeps a small one in the cache.
    """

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
        numbers = self._numbers_for(grads, scalars)
        table = self._table(self.code, self._nest.numbers, numbers, {})
        self.backend.mark_written(self.weights)
        launch = self._launch(self._function, self._tasks, numbers, table, _NO_TABLE)
        return keeping_alive(grads, launch)


def _sizes(batching: Any) -> tuple[int, ...]:
    shape = (1,) + batching.view.shape
    return batching.view.members, batching.view.cuts, math.prod(shape[:-2]), *shape[-2:]


@cache
def _pool() -> ThreadPoolExecutor:
    """Returns plain Python threads, and not OpenMP's.

    Several frameworks bring their own OpenMP runtimes into one process, and none survives a fork.
    """
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tlx_optim")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _run_on_threads(
    kernel: Callable[..., None], arguments: tuple[object, ...], threads: int
) -> None:
    """Call `kernel` on each thread, this one included. The calls share out the work themselves."""
    helpers = []
    # Even on Ctrl-C, the caller must not free memory that a helper is still reading.
    with uninterrupted():
        # The pool takes no work once the interpreter is exiting. This thread then does it all.
        with suppress(RuntimeError):
            for _ in range(threads - 1):
                helpers.append(_pool().submit(kernel, *arguments))
        kernel(*arguments)
        for helper in helpers:
            if not helper.cancel():
                helper.result()
