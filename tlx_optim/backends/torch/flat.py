"""Run a program that foreach operations cannot, in a number of launches that no tensor adds to.

They have no cast, no select, and no factor for each tensor. So a batch of weights is copied into
one matrix for each input, in which a weight has whole rows of one block each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tlx_optim.aliases import Columns, Grads, Scalars, Tensor, Weights
from tlx_optim.backends.torch import foreach
from tlx_optim.ir.blocks import BLOCK, ENCODES, block_count, encode, scale_positions
from tlx_optim.ir.code import Node, compute_dtype
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR
from tlx_optim.kernels.base import Case, Operand, ProgramKernel, Write, batches
from tlx_optim.kernels.small_slots import FrameworkOps

#: For a weight this large, copies cost more than launches of its own. A batch ends there too.
_ALONE = 1 << 22


class FlatKernel(ProgramKernel):
    description = "torch operations, on flat copies of the smaller weights"
    simplify = True

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        self._alone, together = [], []
        for cohort, span in enumerate(cohorts):
            places = range(span.start, span.stop)
            self._alone += [(cohort, [i]) for i in places if operands[i].size >= _ALONE]
            if small := [i for i in places if operands[i].size < _ALONE]:
                parts = batches([operands[i].size for i in small], _ALONE)
                together += [(cohort, small[part]) for part in parts]
        rows = max((sum(block_count(operands[i].size) for i in x) for _, x in together), default=0)
        with torch.inference_mode(False):
            shape, like = (len(self.case.input_dtypes), rows, BLOCK), self.weights[0]
            room = like.new_empty(shape, dtype=getattr(torch, compute_dtype(self.case.dtype)))
            self._flat = [
                (cohort, places, _Layout(self, [self.weights[i] for i in places], room))
                for cohort, places in together
            ]
        # The views are kept, and their memory is held only during a step.
        self._storage, self._bytes = room.untyped_storage(), room.nbytes
        self._storage.resize_(0)

    def prepare(self, grads: Grads, scalars: Sequence[Scalars], global_norm: Any) -> Write:
        like, inputs = self.weights[0], (self.weights, grads, *self.slots)
        numbers = [foreach.Numbers(self.backend, self.code, x, global_norm, like) for x in scalars]

        def columns(places: list[int]) -> list[list[Tensor]]:
            return [[column[i] for i in places] for column in inputs]

        def write() -> None:
            for cohort, places in self._alone:
                foreach.Batch(numbers[cohort], columns(places)).run()
            self._storage.resize_(self._bytes)
            try:
                for cohort, places, layout in self._flat:
                    _FlatBatch(numbers[cohort], layout).update(columns(places))
            finally:
                self._storage.resize_(0)

        return write

    def may_fail(self, first_run: bool) -> bool:
        return True


def needs_flat(case: Case, kernel: ProgramKernel) -> bool:
    is_wide = set(case.input_dtypes) == {compute_dtype(case.dtype)}
    return not case.sharded and not (is_wide and foreach.runs_on_lists(kernel.code))


class _Layout:
    """Where each weight of a batch lies in the matrices."""

    def __init__(self, kernel: FlatKernel, weights: Weights, room: Tensor) -> None:
        sizes = np.array([weight.numel() for weight in weights])
        counts = -(-sizes // BLOCK)
        starts, rows = counts.cumsum() - counts, int(counts.sum())
        owners = np.repeat(np.arange(len(weights)), counts)
        places = (np.arange(rows) - starts[owners]) * BLOCK
        #: The sizes of the weights and of the gaps behind them, in turn.
        self.lengths = np.column_stack([sizes, counts * BLOCK - sizes]).ravel().tolist()
        self.is_ragged = bool((sizes % BLOCK).any())

        def on_device(table: np.ndarray) -> Tensor:
            return kernel.backend.from_numpy(table.astype(np.int32), room)

        self.owners, self.lanes = on_device(owners), on_device(np.arange(BLOCK))
        self.filled = on_device(sizes[owners, None] - places[:, None])
        self.places = on_device(places[:, None] % NOISE_RANGE * PLACE_FACTOR % NOISE_RANGE)

        scales = scale_positions(kernel.code)
        self.matrices, self.views = [], []
        for position, whole in enumerate(room.flatten(1)):
            if position in scales:
                self.matrices.append(whole[:rows])
                self.views.append(list(whole[:rows].split(counts.tolist())))
                continue
            self.matrices.append(whole[: rows * BLOCK].view(rows, BLOCK))
            parts = whole[: rows * BLOCK].split(self.lengths)[::2]
            self.views.append([_like(kernel.case, *each) for each in zip(weights, parts)])


def _like(case: Case, weight: Tensor, part: Tensor) -> Tensor:
    """Only a copy between equal strides is one launch for all, but blocks fix the order."""
    return (
        part.view(weight.shape)
        if case.has_blocks
        else part.as_strided(weight.shape, weight.stride())
    )


class _FlatBatch(foreach.Batch):
    """Its lists hold one matrix."""

    def __init__(self, numbers: foreach.Numbers, layout: _Layout) -> None:
        super().__init__(numbers, [[matrix] for matrix in layout.matrices])
        self._layout = layout

    def update(self, columns: Columns) -> None:
        views = self._layout.views
        for position in [node.position for node in self._code.nodes if node.op == "input"]:
            torch._foreach_copy_(views[position], columns[position])
        self.run()
        for position, _ in self._code.outputs:
            torch._foreach_copy_(columns[position], views[position])

    def _norms(self, tensors: list[Any]) -> Any:
        return super()._norms(tensors[0].view(-1).split_with_sizes(self._layout.lengths)[::2])

    def _each(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dim():
            return [value.index_select(0, self._layout.owners).unsqueeze(1)]
        return super()._each(value)

    def _one(self, node: Node, args: Sequence[Any]) -> Any:
        backend, layout, rows = self._backend, self._layout, args[0]
        if node.op == "place":
            return (layout.places + layout.lanes * PLACE_FACTOR & NOISE_RANGE - 1).to(rows.dtype)
        if node.op in ENCODES:
            if layout.is_ragged:
                rows = torch.where(layout.lanes < layout.filled, rows, 0)
            noise = (layout.places + args[1].int()) % NOISE_RANGE
            codes, scales = encode(FrameworkOps(backend), rows.float(), noise, ENCODES[node.op])
            return codes, scales.view(-1)
        return super()._one(node, args)
