"""Launch generated Triton kernels on torch tensors. Nothing here waits for the device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from tlx_optim.backends.torch import private
from tlx_optim.common.aliases import Grads, Number, Scalars, Shape, Tensor
from tlx_optim.common.scalars import Traced
from tlx_optim.ir.code import Code
from tlx_optim.ir.passes import split
from tlx_optim.kernels.base import (
    Operand,
    ProgramKernel,
    Write,
    addresses_of,
    cohort_numbers,
    keeping_alive,
    with_device_scalars,
)
from tlx_optim.kernels.cuda.compiler import compiled
from tlx_optim.kernels.cuda.source import TILE_VALUES, Grid

#: A kernel's values are cut into about this many parts at most, so that its tables do not grow with
#: the model. That is enough to keep a card full until nearly the end.
MOST_PARTS = 1 << 15


class Launcher:
    """One Triton function on one device. Its arguments must have the same types on every call."""

    def __init__(self, source: str, **options: Any) -> None:
        if torch.version.hip:
            options.pop("maxnreg", None)  # Only NVIDIA's compiler has it.
        self._function, self._options = compiled(source), options
        self._binary: Any = None

    def __call__(self, programs: int, *arguments: object) -> None:
        # Triton takes longer to find the binary than to launch it. Its interpreter has none.
        if self._binary is None:
            self._binary = self._function[programs,](*arguments, **self._options)
        else:
            self._binary[programs, 1, 1](*arguments)


@cache
def _passes(
    code: Code, dtypes: tuple[str, ...], device: str
) -> list[tuple[Launcher, Launcher | None]]:
    """For each pass: its launcher, and any that then joins its norms."""
    grids = [Grid(code, part, dtypes) for part in split(code)]
    return [
        (
            Launcher(x.source(), **x.options()),
            Launcher(x.each_norm_source()) if x.part.norms else None,
        )
        for x in grids
    ]


@cache
def _joint_norms(
    code: Code, dtypes: tuple[str, ...], order: float, device: str
) -> tuple[Launcher, Launcher]:
    grid = Grid(code, split(code)[0], dtypes, order)
    return Launcher(grid.source(), **grid.options()), Launcher(grid.joint_norm_source())


class TritonKernel(ProgramKernel):
    """Holds the tables that `kernels.cuda.source` describes.

    They have the addresses of the weights and slots, which the plan confirms on every step.
    `self_test` has compiled the passes, so that no compiler can fail after a write.
    """

    description = "a Triton kernel"
    simplify = False
    takes_norms = takes_device_numbers = True
    most_parts = MOST_PARTS

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._device, self._dtypes = self.weights[0].device, self.case.input_dtypes
        sizes = np.array([each.size for each in operands], np.int64)
        part_tiles = -(-int(sizes.sum()) // (TILE_VALUES * self.most_parts))
        parts = -(-sizes // (part_tiles * TILE_VALUES))
        addresses = np.array([each.addresses for each in operands], np.int64)
        columns: list[Any] = [parts.cumsum() - parts, sizes, cohort_numbers(cohorts), addresses]
        owners = np.repeat(np.arange(len(sizes)), parts)
        self._tables = self._upload(np.concatenate([np.column_stack(columns).ravel(), owners]))
        self._counts = len(sizes), len(owners), part_tiles
        self._gradients: tuple[bytes, Tensor] = b"", None

        # A global norm needs a row too.
        rows = max(1, len(self.code.norms))
        self._norms, self._partials = (self._new(rows * count) for count in self._counts[:2])
        self._zero = self._new(1).zero_()
        self._passes = _passes(self.code, self._dtypes, self.case.device)

    def joint_norms(
        self, code: Code, grads: Grads, scalars: Sequence[Scalars], order: float, earlier: Scalars
    ) -> list[Tensor]:
        measure, join = _joint_norms(code, self._dtypes, order, self.case.device)
        parts, zero, norms = self._counts[1], self._zero, [self._new(()) for _ in earlier]
        if len(self._partials) < len(norms) * parts:
            self._partials = self._new(len(norms) * parts)
        numbers = self._scalars(code, scalars) if scalars else (zero, zero)
        tables = self._tables, self._addresses(grads), *numbers, zero, zero, self._partials
        earlier = list(map(self._number, earlier))
        with self._on_device():
            measure(parts, *tables, *self._counts)
            for row, (before, norm) in enumerate(zip(earlier, norms)):
                join(1, self._partials, before, norm, row * parts, (row + 1) * parts)
        return norms

    def prepare(self, grads: Grads, scalars: Sequence[Scalars], skip: Tensor = None) -> Write:
        numbers = *self._scalars(self.code, scalars), self._number(skip)
        self.backend.mark_written(self.weights)
        return keeping_alive(grads, partial(self._launch, self._addresses(grads), *numbers))

    def _launch(self, *inputs: Tensor) -> None:
        tables, norms, partials = self._tables, self._norms, self._partials
        tensors, parts, _ = self._counts
        with self._on_device():
            for run, join in self._passes:
                run(parts, tables, *inputs, norms, partials, *self._counts)
                if join is not None:
                    join(tensors, tables, partials, norms, tensors, parts)

    def _addresses(self, grads: Grads) -> Tensor:
        """The table `gradients`. It is uploaded only if they have moved, and often none has."""
        addresses = np.asarray(addresses_of(self.backend, grads), np.int64)
        key = addresses.tobytes()
        if key != self._gradients[0]:
            self._gradients = key, self._upload(addresses)
        return self._gradients[1]

    def _scalars(self, code: Code, rows: Sequence[Scalars]) -> tuple[Tensor, Tensor]:
        """Returns the tables `scalars` and `device_scalars`."""
        measured = [self._number(rows[0][position]) for position in code.device_scalars]
        unread = dict.fromkeys(code.device_scalars, 0.0)
        numbers = [x for row in rows for x in with_device_scalars(row, unread)] or [0.0]
        rates = {i: x.tensor for i, x in enumerate(numbers) if type(x) is Traced}
        on_host = [0.0 if i in rates else x for i, x in enumerate(numbers)]
        table = self._upload(np.array(on_host, np.float64))
        if rates:
            private.foreach_copy_([table[i] for i in rates], list(rates.values()))
        return table, torch.stack(measured) if len(measured) > 1 else (measured or [self._zero])[0]

    def _number(self, value: Number) -> Tensor:
        return self._zero if value is None else self.backend.scalar(value, "float64", self._zero)

    def _new(self, shape: int | Shape) -> Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self._device)

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the current device. Its interpreter reports to NumPy instead."""
        if self._device.type == "cuda":
            return torch.cuda.device(self._device)
        return np.errstate(all="ignore")

    def _upload(self, table: np.ndarray) -> Tensor:
        # Only a copy from pinned memory never waits. torch keeps that memory until it is done.
        dtype, is_card = getattr(torch, table.dtype.name), self._device.type == "cuda"
        host = torch.empty(len(table), dtype=dtype, device="cpu", pin_memory=is_card)
        host.numpy()[:] = table
        return host.to(self._device, non_blocking=True, copy=True)
