"""Distributed training. DDP and FSDP2 average the gradients themselves, in the backward pass.

Under FSDP2 the weights are DTensors: each rank updates its own shards, with the norms of the
wholes. A rank's shard may be shorter than another's, or empty. So whatever decides on a collective
is read from the whole tensors, which look the same on every rank.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.distributed as dist

from tlx_optim.backends.torch import foreach, private
from tlx_optim.common import versions
from tlx_optim.common.aliases import Columns, Gradient, Grads, Scalars, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import BLOCK
from tlx_optim.ir.code import GRADIENT, WEIGHT, Code, compute_dtype
from tlx_optim.ir.programs import clip_program, clips_by_norm, takes_norms
from tlx_optim.ir.update import Update
from tlx_optim.kernels.base import Case, Formula, Kernel, Operand, Selection, Unavailable, Write

local, as_shard_of = private.local_shard, private.as_shard_of


@cache
def _require_dtensors(device: str) -> None:
    """On a CPU, FSDP2 before 2.9 gives the sum of the ranks' gradients for their mean."""
    release = "2.9" if device == "cpu" else "2.7"
    versions.require(f"a sharded weight (a DTensor) on {device}", "torch", release)


def is_sharded(tensor: Tensor) -> bool:
    # The module is slow to import, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def placed_like(tensor: Tensor, weight: Weight) -> Tensor:
    """`tensor` cut as `weight` is. If it holds partial sums, this adds them up."""
    if not is_sharded(tensor) or tensor.placements == weight.placements:
        return tensor
    return tensor.redistribute(weight.device_mesh, weight.placements)


def gathered(tensor: Tensor) -> Tensor:
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def own_part(whole: Tensor, like: Tensor) -> Tensor:
    """This rank's shard of a tensor that every rank has, if it were cut as `like` is."""
    from torch.distributed.tensor import distribute_tensor

    _require_dtensors(like.device_mesh.device_type)
    return local(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None))


def write(target: Tensor, whole: Tensor) -> None:
    """Every rank has `whole`, and keeps its own part. Scales may come as a vector."""
    local(target).copy_(own_part(whole.reshape(target.shape), target))


def is_under_fsdp(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get(private.FSDP2)
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass FSDP2 may leave gathered copies in the places of the weights."""
    if private.FSDP2 in sys.modules:
        for module in filter(is_under_fsdp, model.modules()):
            module.reshard()


def reshard_all() -> None:
    """`reshard` every model, for a caller that has only the weights."""
    for module in private.sharded_modules():
        reshard(module)


def weight_fault(backend: Backend, weight: Weight) -> str | None:
    _require_dtensors(weight.device_mesh.device_type)
    if any(placement.is_partial() for placement in weight.placements):
        return "is a DTensor of partial sums: redistribute it first"
    reason = backend.irregularity(local(weight))
    return reason and f"is a DTensor whose shard cannot be updated in place: {reason}"


def gradient_fault(grad: Gradient, weight: Weight) -> str | None:
    if not is_sharded(weight):
        return "is a DTensor, but the weight is not"
    if not is_sharded(grad):
        return "is a plain tensor, but the weight is a DTensor"
    return None if grad.device_mesh == weight.device_mesh else "is on another device mesh"


def norms(backend: Backend, tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    """The norm of each whole tensor, the same on every rank. Some may be plain tensors."""
    tensors = list(map(_summed, tensors))
    found: dict[int, Tensor] = {}
    for places in _alike(tensors):
        like, chosen = tensors[places[0]], [tensors[place] for place in places]
        if is_sharded(like):
            own = torch.stack(foreach.norms(backend, list(map(local, chosen)), order))
            found.update(zip(places, _across_ranks(like, order, own)))
        else:
            found.update(zip(places, foreach.norms(backend, chosen, order)))
    return [found[place] for place in range(len(tensors))]


def local_columns(columns: Columns) -> list[list[Tensor]]:
    """This rank's shards of some weights, gradients and slots. Plain tensors stay as they are."""
    wholes, shards = columns[WEIGHT], []
    for column in columns:
        if not is_sharded(column[0]):
            shards.append(list(column))
            continue
        own = list(map(local, map(placed_like, column, wholes)))
        # A shard's scales have its rows, but operations take them as a vector.
        shards.append(own if column[0].shape == wholes[0].shape else [x.view(-1) for x in own])
    return shards


def single_cut(weight: Weight) -> tuple[dist.ProcessGroup, int] | None:
    """The ranks that a DTensor is cut across, and its axis, if it is cut only once and in order."""
    from torch.distributed.tensor import Shard

    mesh, placements = weight.device_mesh, weight.placements
    cuts = [i for i, each in enumerate(placements) if mesh.size(i) > 1 and not each.is_replicate()]
    if len(cuts) != 1 or type(placements[cuts[0]]) is not Shard:
        return None
    return mesh.get_group(cuts[0]), placements[cuts[0]].dim


def shard_bounds(length: int, ranks: int, rank: int) -> tuple[int, int]:
    """Where a rank's shard of an axis starts and stops. The last shards may be short or empty."""
    size = math.ceil(length / ranks)
    return min(rank * size, length), min((rank + 1) * size, length)


def execute(backend: Backend, code: Code, columns: Columns, scalars: Scalars) -> list[Tensor]:
    """`Kernels.execute`, where some of the tensors are DTensors."""
    weights = list(map(_summed, columns[WEIGHT]))
    grads = list(columns[GRADIENT])
    for places in _alike(weights):
        wholes = [weights[place] for place in places]
        chosen = [[column[place] for place in places] for column in columns]
        if is_sharded(wholes[0]):
            shards = local_columns(chosen)
            combine = partial(_across_ranks, wholes[0], 2)
            sizes = list(map(_largest_shard, wholes))
            results = foreach.execute(backend, code, shards, scalars, sizes, combine)
            if GRADIENT not in dict(code.outputs):
                continue
            results = list(map(as_shard_of, wholes, results))
        else:
            results = backend.kernels.execute(code, chosen, scalars)
        for place, result in zip(places, results):
            grads[place] = result
    return grads


class ShardKernel(Kernel):
    """A kernel for plain tensors serves shards too, unless it would take norms of them."""

    def __init__(self, backend: Backend, case: Case, path: Callable[[Case], Kernel]) -> None:
        super().__init__(backend, case)
        if takes_norms(case.update):
            raise Unavailable("the rule takes norms of whole tensors, and this rank has shards")
        self._clip = None
        if clips_by_norm(case.clip):
            self._clip = clip_program(case.clip)
            case = case._replace(clip=None, grad_dtype=compute_dtype(case.dtype))
        self._kernel = path(case._replace(sharded=False))
        self.description = f"{self._kernel.description}, on this rank's shards"

    def bind(self, operands: list[Operand], cohorts: list[slice]) -> None:
        super().bind(operands, cohorts)
        shards = [Operand.of(self.backend, *map(local, each.tensors)) for each in operands]
        filled = [place for place, each in enumerate(shards) if each.size]
        self._filled = Selection(self._kernel, shards, cohorts, filled)

    def formula(self, update: Update) -> Formula:
        return self._kernel.formula(update)

    def prepare(self, grads: Grads, scalars: Sequence[Scalars]) -> Write:
        backend, clip = self.backend, self._clip
        grads = list(map(placed_like, grads, self.weights))
        if clip is not None:
            grads = execute(backend, clip.code, [grads, grads], clip.scalars({}))
        backend.mark_written(self.weights)
        if not self._filled.places:
            return lambda: None
        own = [local(grads[place]) for place in self._filled.places]
        shards = list(map(backend.align, own, self._kernel.weights))
        return self._kernel.prepare(shards, self._filled.scalars(scalars))

    def may_fail(self, first_run: bool) -> bool:
        return self._kernel.may_fail(first_run)


def _alike(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The places of tensors that can share a collective."""
    groups = defaultdict(list)
    for place, each in enumerate(tensors):
        key = (each.device_mesh, each.placements, each.device) if is_sharded(each) else None
        groups[key].append(place)
    return list(groups.values())


def _largest_shard(whole: Tensor) -> int:
    """The number of values that no rank's shard exceeds."""
    shape = list(whole.shape)
    for axis, placement in enumerate(whole.placements):
        if placement.is_shard():
            shape[placement.dim] = math.ceil(shape[placement.dim] / whole.device_mesh.size(axis))
    return math.prod(shape)


def _summed(tensor: Tensor) -> Tensor:
    if not is_sharded(tensor) or not any(each.is_partial() for each in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)


def _across_ranks(like: Tensor, order: float, own: Tensor) -> Tensor:
    """The norms of whole tensors that are cut as `like` is, from a vector of their shards'."""
    mesh = like.device_mesh
    found = own.to(mesh.device_type)
    for axis, placement in enumerate(like.placements):
        if not placement.is_replicate():
            parts = found.new_empty((mesh.size(axis), len(found)))
            torch.distributed.all_gather(list(parts), found, group=mesh.get_group(axis))
            # In units of the largest part, the squares cannot overflow.
            unit = parts.amax(0).clamp(1, torch.finfo(parts.dtype).max)
            found = unit * torch.linalg.vector_norm(parts / unit, order, dim=0)
    return found.to(own.device)


_AVAILABLE = dist.is_available()


def in_group() -> bool:
    """Whether this process has joined a process group. Without one there is no DDP or DTensor."""
    return _AVAILABLE and dist.is_initialized()


def any_sharded(tensors: Sequence[Tensor]) -> bool:
    return in_group() and any(map(is_sharded, tensors))


class TorchReplicas(Backend):
    def accelerators(self) -> list[str]:
        cuda = range(torch.cuda.device_count())
        found = [f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in cuda]
        return found + ["mps"] * torch.backends.mps.is_available()

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        # Tensor parallelism leaves the gradients of replicated weights as partial sums.
        if not any_sharded(grads):
            return grads
        placed = list(map(placed_like, grads, weights))
        return grads if all(new is old for new, old in zip(placed, grads)) else placed

    def is_sharded(self, weight: Weight) -> bool:
        return is_sharded(weight)

    def cuts_blocks(self, weight: Weight) -> bool:
        """The answer ignores the number of ranks, so that a checkpoint loads at any number."""
        if not is_sharded(weight):
            return False
        by_rows = all(x.is_replicate() or getattr(x, "dim", None) == 0 for x in weight.placements)
        return not by_rows or math.prod(weight.shape[1:]) % BLOCK != 0

    def sharded_scales(self, scales: Tensor, weight: Weight) -> Tensor:
        """They get a row for each row of the weight, so that both are cut at the same places."""
        from torch.distributed.tensor import empty

        shape = weight.shape[0], math.prod(weight.shape[1:]) // BLOCK
        layout = {"device_mesh": weight.device_mesh, "placements": weight.placements}
        with torch.inference_mode(False):
            sharded = empty(shape, dtype=scales.dtype, **layout).to(weight.device)
            write(sharded, scales)
        return sharded

    def may_hold_back_gradients(self, weights: Weights) -> bool:
        return any_sharded(weights)

    def is_chief(self) -> bool:
        return not in_group() or dist.get_rank() == 0

    def barrier(self) -> None:
        if in_group():
            dist.barrier()
