"""Run a program that foreach operations cannot, with no more launches for more weights.

Those have no cast, no select, and no factor for each tensor. So a batch of weights is copied into
one matrix for each input, in which a weight has whole rows of one block each.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

from tlx_optim.backends.torch import foreach, private
from tlx_optim.common.aliases import Columns, Grads, Scalars, Tensor, Weights
from tlx_optim.ir.blocks import BLOCK, TOP_CODES, block_count, scale_positions
from tlx_optim.ir.code import Code, compute_dtype
from tlx_optim.kernels import pieces
from tlx_optim.kernels.base import Case, Operand, ProgramKernel, Write

#: Other devices, such as Apple's MPS and XLA, refuse to resize a storage.
_RESIZABLE = ("cpu", "cuda")


class FlatKernel(ProgramKernel):
    description = "torch operations, on flat copies of the smaller weights"
    simplify = by_bits = True

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        case, sizes = self.case, [block_count(each.size) * BLOCK for each in operands]
        limit = pieces.values_at_once(self.code, case.dtype, case.device, len(case.input_dtypes))
        self._alone, self._flat = [], []
        for cohort, span in enumerate(cohorts):
            places = range(span.start, span.stop)
            # For a weight that fills half a batch, copies cost more than launches of its own.
            large = [i for i in places if 2 * sizes[i] > limit]
            if large:
                self._alone.append((cohort, large))
            small = [i for i in places if 2 * sizes[i] <= limit]
            for batch in pieces.batches([sizes[i] for i in small], limit):
                placement = _Placement([self.weights[i] for i in small[batch]])
                self._flat.append((cohort, small[batch], placement))
        self._buffer = _Buffer(case, self.code, [placement for *_, placement in self._flat])
        scales = [self.slots[position - 2] for position in scale_positions(self.code)]
        self._scales = [tensor for column in scales for tensor in column]
        self._left_at: list[int] | None = None

    def _versions(self) -> list[int] | None:
        """How often each slot's scales have been written; None if inference mode hides that."""
        with suppress(RuntimeError):
            return [private.version_of(scales) for scales in self._scales]
        return None

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        backend, code = self.backend, self.code
        like, inputs = self.weights[0], (self.weights, grads, *self.slots)
        # Only a load can bring old codes back, once this kernel has coded the slots itself.
        was_loaded = self._left_at is None or self._left_at != self._versions()
        numbers = [foreach.ScalarNodes(backend, code, x, like, was_loaded) for x in scalars]

        def columns(places: list[int]) -> list[list[Tensor]]:
            return [[column[i] for i in places] for column in inputs]

        def write() -> None:
            for cohort, places in self._alone:
                given = columns(places), scalars[cohort]
                foreach.execute(backend, code, *given, reads_version_2=was_loaded)
            if self._flat:
                with self._buffer.allocated() as copies:
                    for (cohort, places, placement), own in zip(self._flat, copies):
                        _FlatBatch(numbers[cohort], placement, own).update(columns(places))
            self._left_at = self._versions()

        return write

    def may_fail(self, first_run: bool) -> bool:
        return True


def needs_flat(case: Case, kernel: ProgramKernel) -> bool:
    is_wide = set(case.input_dtypes) == {compute_dtype(case.dtype)}
    return not case.sharded and not (is_wide and foreach.runs_on_lists(kernel.code))


class _Placement:
    """Where each weight of a batch lies in the matrices."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.sizes = weights, [weight.numel() for weight in weights]
        #: How many rows each weight has, and the first of them.
        self.counts = list(map(block_count, self.sizes))
        *self.starts, self.rows = accumulate(self.counts, initial=0)
        #: The sizes of the weights and of the gaps behind them, in turn.
        self.lengths = [length for size in self.sizes for length in (size, -size % BLOCK)]
        self.is_ragged = any(size % BLOCK for size in self.sizes)

    def for_each_row(self, numbers: list[int]) -> Tensor:
        """A column with the number of each row's weight. An upload would wait for the device."""
        column = self.weights[0].new_zeros((self.rows, 1), dtype=torch.int32)
        private.foreach_add_(column.split(self.counts), numbers)
        return column


class _Copies:
    """A matrix for each input of a batch, and the view of it for each weight."""

    def __init__(
        self, case: Case, scales: set[int], placement: _Placement, vectors: list[Tensor]
    ) -> None:
        rows = placement.rows
        self.matrices, self.views = [], []
        for position, vector in enumerate(vectors):
            if position in scales:
                self.matrices.append(vector[:rows])
                self.views.append(list(vector[:rows].split(placement.counts)))
                continue
            self.matrices.append(vector[: rows * BLOCK].view(rows, BLOCK))
            parts = vector[: rows * BLOCK].split(placement.lengths)[::2]
            self.views.append([_like(case, *each) for each in zip(placement.weights, parts)])


class _Buffer:
    """The memory of the copies, which the batches use in turn. It is held only during a step."""

    def __init__(self, case: Case, code: Code, placements: list[_Placement]) -> None:
        self._case, self._scales, self._placements = case, scale_positions(code), placements
        self._vectors: list[Tensor] = []
        self._copies: list[_Copies] = []

    @contextmanager
    def allocated(self) -> Iterator[list[_Copies]]:
        """A block in which the copies have memory. Their views are kept if a storage can shrink."""
        try:
            for vector in self._vectors:
                vector.untyped_storage().resize_(vector.nbytes)
            if not self._vectors:
                self._vectors, self._copies = self._made()
            yield self._copies
        finally:
            if torch.device(self._case.device).type not in _RESIZABLE:
                self._vectors, self._copies = [], []
            for vector in self._vectors:
                vector.untyped_storage().resize_(0)

    def _made(self) -> tuple[list[Tensor], list[_Copies]]:
        case, scales, rows = self._case, self._scales, max(x.rows for x in self._placements)
        dtypes = [x if x in TOP_CODES else compute_dtype(case.dtype) for x in case.input_dtypes]
        sizes = [rows if at in scales else rows * BLOCK for at in range(len(dtypes))]
        with torch.inference_mode(False):
            vectors = [
                torch.empty(size, dtype=getattr(torch, dtype), device=case.device)
                for size, dtype in zip(sizes, dtypes)
            ]
            return vectors, [
                _Copies(case, scales, placement, vectors) for placement in self._placements
            ]


def _like(case: Case, weight: Tensor, part: Tensor) -> Tensor:
    """A view of `part` like `weight`, with its strides unless 8-bit blocks need C order.

    Only between equal strides is a copy of a list one launch.
    """
    if case.has_blocks:
        return part.view(weight.shape)
    return part.as_strided(weight.shape, weight.stride())


class _FlatBatch(foreach.Batch):
    """A batch whose weights have been copied into one matrix for each input."""

    def __init__(
        self, numbers: foreach.ScalarNodes, placement: _Placement, copies: _Copies
    ) -> None:
        super().__init__(numbers, [[matrix] for matrix in copies.matrices])
        self._placement, self._views = placement, copies.views

    @cached_property
    def _owners(self) -> Tensor:
        return self._placement.for_each_row(list(range(len(self._placement.sizes)))).view(-1)

    @cached_property
    def _row_places(self) -> Tensor:
        starts = self._placement.for_each_row(self._placement.starts)
        return super()._places(self._placement.rows * BLOCK).sub_(starts, alpha=BLOCK)

    @cached_property
    def _is_filled(self) -> Tensor:
        """False in the gaps behind the weights, which hold whatever was there before."""
        filled = self._placement.for_each_row(self._placement.sizes) - self._row_places
        return torch.arange(BLOCK, dtype=torch.int32, device=filled.device) < filled

    def _places(self, size: int) -> Tensor:
        """Returns each row's offset in its own weight, for all the rows. `size` is not needed."""
        return self._row_places

    def _encoded(self, values: Tensor, offset: int, dtype: str) -> tuple[Tensor, Tensor]:
        if self._placement.is_ragged:
            values = torch.where(self._is_filled, values, 0)
        return super()._encoded(values, offset, dtype)

    def update(self, columns: Columns) -> None:
        views = self._views
        for position in [node.position for node in self._code.nodes if node.op == "input"]:
            private.foreach_copy_(views[position], columns[position])
        self.run()
        for position, _ in self._code.outputs:
            private.foreach_copy_(columns[position], views[position])

    def _norms(self, tensors: list[Tensor]) -> Tensor:
        return super()._norms(tensors[0].view(-1).split_with_sizes(self._placement.lengths)[::2])

    def _each(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dim():
            return [value.index_select(0, self._owners).unsqueeze(1)]
        return super()._each(value)
