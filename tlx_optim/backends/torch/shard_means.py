"""Run a matrix rule of means and norms, such as Adafactor, on a rank's shards.

Each rank sums its own values, and the ranks add those sums up. Every rank then has the small
results whole, as it has Adafactor's factors. No weight, gradient or slot is sent.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from tlx_optim.backends.torch import private, shards
from tlx_optim.common.aliases import Tensor
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import scale_positions
from tlx_optim.ir.code import WEIGHT, Node, compute_dtype
from tlx_optim.ir.operations import ON_AXES, REDUCTIONS
from tlx_optim.kernels.interpreter import node_value, run_nodes, shared_values
from tlx_optim.kernels.stacked import Job

#: A tensor of the weight's size is a list with the values of each box. Others are whole.
_Value = Tensor | list[Tensor]


class _Box(NamedTuple):
    """A range of a shard that is also a block of the array (weights, members, parts, *shape).

    A shard of a fused weight has one for each part that it reaches into.
    """

    start: int
    length: int
    block: tuple[slice, ...]


def serves(job: Job) -> bool:
    view, cut = job.batching.view, shards.single_cut(job.columns[WEIGHT][0])
    if cut is None or scale_positions(job.code):
        return False
    is_plain = view.transposed_shape[len(view.stack) :] == view.whole_shape
    has_only_means = all(x.op in REDUCTIONS for x in job.code.nodes if x.op in ON_AXES)
    return is_plain and has_only_means and not 0 < view.axes.index(cut[1]) < len(view.stack)


def execute(backend: Backend, job: Job) -> None:
    batch = _ShardBatch(backend, job)
    shared = shared_values(backend, job.code, job.scalars, batch.columns[WEIGHT][0])
    results = run_nodes(job.code, shared, batch.read, batch.compute)
    # All collectives come before the first write.
    results = {position: batch.as_stored(position, x) for position, x in results.items()}
    for position, value in results.items():
        batch.write(position, value)


class _ShardBatch:
    def __init__(self, backend: Backend, job: Job) -> None:
        weight, view = job.columns[WEIGHT][0], job.batching.view
        cut = shards.single_cut(weight)
        assert cut is not None
        self._backend, self._view, self._own_shapes = backend, view, job.batching.own_shapes
        self._group, self._axis = cut[0], view.axes.index(cut[1])
        self._dtype, self._mesh_device = backend.dtype(weight), weight.device_mesh.device_type
        self.columns = shards.local_columns(job.columns)
        self._batch = len(job.columns[WEIGHT]), view.members, view.cuts
        ranks = dist.get_world_size(self._group), dist.get_rank(self._group)
        self._boxes = self._boxes_of(*shards.shard_bounds(weight.shape[cut[1]], *ranks))

    def _boxes_of(self, start: int, stop: int) -> list[_Box]:
        view, axis = self._view, self._axis - len(self._view.stack)

        def box(first: int, last: int, ranges: dict[int, tuple[int, int]]) -> _Box:
            sizes = enumerate((*self._batch, *view.shape))
            block = tuple(slice(*ranges.get(at, (0, size))) for at, size in sizes)
            return _Box(first - start, last - first, block)

        if axis < 0:
            inner = math.prod(view.stack[1:])
            boxes = [box(start, stop, {1: (start * inner, stop * inner)})]
        elif axis > 0:
            boxes = [box(start, stop, {3 + axis: (start, stop)})]
        else:
            boxes = []
            for part, offset in enumerate(range(0, view.whole_shape[0], view.shape[0])):
                first, last = max(start, offset), min(stop, offset + view.shape[0])
                rows = first - offset, last - offset
                boxes.append(box(first, last, {2: (part, part + 1), 3: rows}))
        return [each for each in boxes if each.length > 0]

    def _views(self, position: int, box: _Box) -> list[Tensor]:
        turned = (x.permute(self._view.axes) for x in self.columns[position])
        return [x.narrow(self._axis, box.start, box.length) for x in turned]

    def read(self, position: int) -> _Value:
        def stacked(tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
            x = torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0]
            return self._backend.cast(x, compute_dtype(self._dtype)).reshape(shape)

        own = self._own_shapes[position]
        if own is not None:
            return stacked(self.columns[position], (*self._batch, *own))
        return [
            stacked(self._views(position, box), [x.stop - x.start for x in box.block])
            for box in self._boxes
        ]

    def compute(self, node: Node, args: Sequence[_Value]) -> _Value:
        def on(tensors: Sequence[Tensor]) -> Tensor:
            return node_value(self._backend, node, tensors, self._dtype, self._batch)

        if node.op in REDUCTIONS:
            return self._reduced(node, args[0]) if isinstance(args[0], list) else on(args)
        if not any(isinstance(x, list) for x in args):
            shape = torch.broadcast_shapes(*(x.shape for x in args))  # type: ignore[union-attr]
            if shape[len(self._batch) :] != self._view.shape:
                return on(args)
        return list(map(on, zip(*map(self._in_boxes, args))))

    def _reduced(self, node: Node, values: list[Tensor]) -> Tensor:
        if node.op == "mean":
            count = math.prod((*self._batch, *self._view.shape)[axis] for axis in node.axes)
            result = self._sum(values, node.axes) / count
        else:
            wide = getattr(torch, self._backend.widest_dtype(self.columns[WEIGHT][0]))
            result = self._sum([x.to(wide).square() for x in values], node.axes).sqrt()
        return self._backend.cast(result, compute_dtype(self._dtype))

    def _sum(self, values: list[Tensor], axes: tuple[int, ...]) -> Tensor:
        """The sums of the whole tensors along `axes`, in the widest dtype. torch adds in a tree."""
        like, shape = self.columns[WEIGHT][0], [*self._batch, *self._view.shape]
        for axis in axes:
            shape[axis] = 1
        total = like.new_zeros(shape, dtype=getattr(torch, self._backend.widest_dtype(like)))
        for target, x in zip(self._in_boxes(total), values):
            target += x.sum(axes, keepdim=True) if axes else x
        total = total.to(self._mesh_device)
        dist.all_reduce(total, group=self._group)
        return total.to(like.device)

    def _in_boxes(self, x: _Value) -> list[Tensor]:
        if isinstance(x, list):
            return x
        return [
            x[tuple(at if size > 1 else slice(None) for at, size in zip(box.block, x.shape))]
            for box in self._boxes
        ]

    def as_stored(self, position: int, value: _Value) -> _Value:
        """A slot of its own shape is whole on each rank, even if that shape is the weight's."""
        if self._own_shapes[position] is None:
            return self._in_boxes(value)
        return self._sum(value, ()) if isinstance(value, list) else value

    def write(self, position: int, value: _Value) -> None:
        if isinstance(value, list):
            pairs = [(self._views(position, box), x) for box, x in zip(self._boxes, value)]
        else:
            pairs = [(self.columns[position], value)]
        for targets, x in pairs:
            private.foreach_copy_(targets, x.reshape(len(targets), *targets[0].shape).unbind())
