"""Launch generated Triton kernels on torch tensors. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from tlx_optim.backends.base import Backend
from tlx_optim.kernels.base import Job, ProgramKernel
from tlx_optim.kernels.cuda.compiler import OPTIONS, compiled
from tlx_optim.kernels.cuda.intrinsics import finish_norms
from tlx_optim.kernels.cuda.source import CHUNK_VALUES, Grid, norm_nodes
from tlx_optim.kernels.passes import split


class TritonKernel(ProgramKernel):
    """Holds the tables that `kernels.cuda.source` describes.

    They have the addresses of the weights and slots. The plan drops it when a weight's changes.
    """

    def __init__(self, backend: Backend, job: Job) -> None:
        super().__init__(job, simplify=False)
        self._backend, self._device = backend, job.weights[0].device
        sizes = np.array([weight.numel() for weight in job.weights], np.int64)
        chunks = -(-sizes // CHUNK_VALUES)
        bounds = np.concatenate([[0], np.cumsum(chunks)])
        addresses = [backend.addresses(column) for column in (job.weights, *job.slots)]
        self._counts = len(sizes), int(bounds[-1])
        self._owners = self._upload(np.repeat(np.arange(len(sizes), dtype=np.int32), chunks))
        self._tensors = self._upload(np.column_stack([bounds[:-1], sizes, *addresses]))
        self._bounds = self._upload(bounds)

        norms = norm_nodes(self.code)
        # Never empty: Triton takes no tensor that has no memory.
        self._norms, self._partials, self._no_global_norm = (
            torch.empty(max(1, len(norms) * count), dtype=torch.float64, device=self._device)
            for count in (*self._counts, 0)
        )
        self._passes = []
        for part in split(self.code):
            grid = Grid(self.code, part, job.case.dtype, job.grad_dtype, len(job.slots))
            rows = np.array([norms.index(index) for index in part.norms], np.int32)
            self._passes.append(
                (compiled(grid.source()), self._upload(rows) if len(rows) else None)
            )
        # An empty grid only compiles, so that a failure comes before any weight is written.
        self._launch(self._bounds, self._no_global_norm, 0, 0)

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        backend, weights = self._backend, self.job.weights
        bits = np.array(scalars, np.float64).view(np.int64)
        step = self._upload(np.concatenate([bits, np.array(backend.addresses(grads), np.int64)]))
        if global_norm is None:
            global_norm = self._no_global_norm
        self._launch(step, backend.scalar(global_norm, "float64", weights[0]), *self._counts)
        backend.mark_written(weights)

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
