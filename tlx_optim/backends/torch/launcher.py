"""Launch generated Triton kernels on torch tensors. Nothing here waits for the device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch

from tlx_optim.aliases import Grads, Scalars
from tlx_optim.ir.passes import split
from tlx_optim.kernels.base import (
    Operand,
    ProgramKernel,
    Write,
    addresses_of,
    cohort_numbers,
    keeping_alive,
)
from tlx_optim.kernels.cuda.compiler import OPTIONS, compiled
from tlx_optim.kernels.cuda.intrinsics import finish_norms
from tlx_optim.kernels.cuda.source import CHUNK_VALUES, Grid


class TritonKernel(ProgramKernel):
    """Holds the tables that `kernels.cuda.source` describes.

    They have the addresses of the weights and slots, which the plan confirms on every step.
    """

    description = "a Triton kernel"
    simplify = False

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._device = self.weights[0].device
        sizes = np.array([each.size for each in operands], np.int64)
        chunks = -(-sizes // CHUNK_VALUES)
        bounds = np.concatenate([[0], np.cumsum(chunks)])
        addresses = np.array([each.addresses for each in operands], np.int64)
        self._counts = len(sizes), int(bounds[-1])
        self._owners = self._upload(np.repeat(np.arange(len(sizes), dtype=np.int32), chunks))
        columns: list[Any] = [bounds[:-1], sizes, cohort_numbers(cohorts), addresses]
        self._tensors = self._upload(np.column_stack(columns))
        self._bounds = self._upload(bounds)

        norms = self.code.norms
        # Never empty: Triton takes no tensor that has no memory.
        self._norms, self._partials, self._no_global_norm = (
            torch.empty(max(1, len(norms) * count), dtype=torch.float64, device=self._device)
            for count in (*self._counts, 0)
        )
        self._passes = []
        for part in split(self.code):
            grid = Grid(self.code, part, self.case.input_dtypes)
            rows = np.array([norms.index(index) for index in part.norms], np.int32)
            uploaded = self._upload(rows) if len(rows) else None
            self._passes.append((compiled(grid.source()), uploaded))
        # An empty grid only compiles, so that a failure comes before any weight is written.
        self._launch(self._bounds, self._no_global_norm, 0, 0)

    def prepare(self, grads: Grads, scalars: Sequence[Scalars], global_norm: Any) -> Write:
        memory = self.backend.memory
        bits = np.array(scalars, np.float64).ravel().view(np.int64)
        step = self._upload(
            np.concatenate([np.array(addresses_of(self.backend, grads), np.int64), bits])
        )
        norm = self._no_global_norm if global_norm is None else global_norm
        norm = self.backend.scalar(norm, "float64", self.weights[0])
        memory.mark_written(self.weights)
        return keeping_alive(grads, partial(self._launch, step, norm, *self._counts))

    def _launch(self, step: Any, global_norm: Any, tensors: int, chunks: int) -> None:
        norms, partials, counts = self._norms, self._partials, self._counts
        with self._on_device():
            for kernel, rows in self._passes:
                tables = self._owners, self._tensors, step, global_norm, norms, partials
                kernel[chunks,](*tables, *counts, **OPTIONS)
                if rows is not None:
                    finish = finish_norms[tensors, len(rows)]
                    finish(self._bounds, partials, rows, norms, *counts, **OPTIONS)

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device. Its interpreter reports to NumPy instead."""
        if self._device.type == "cuda":
            return torch.cuda.device(self._device)
        return np.errstate(all="ignore")

    def _upload(self, table: np.ndarray) -> Any:
        host = torch.from_numpy(table)
        if self._device.type != "cuda":
            return host.clone()
        # Only a copy from pinned memory never waits. torch keeps that memory until it is done.
        return host.pin_memory().to(self._device, non_blocking=True)
