"""DTensors, as FSDP2 makes them: each rank updates its own shards, with the norms of the wholes.

A rank's shard may be shorter than another's, or empty. So whatever decides on a collective is
read from the whole tensors, which look the same on every rank.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tlx_optim.backends.base import Backend
from tlx_optim.backends.torch import foreach
from tlx_optim.kernels.base import Case, Job, Kernel, Offer, Unavailable
from tlx_optim.kernels.code import GRADIENT, WEIGHT, Code, compute_dtype
from tlx_optim.kernels.interpreter import OpsKernel
from tlx_optim.kernels.programs import clip_program, update_program
from tlx_optim.rule import Rule

SHARDED = "the weight is a DTensor"


def is_sharded(tensor: Any) -> bool:
    # The module is slow to import, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """This rank's shard itself: `to_local()` gives a new view whenever autograd is on."""
    return tensor._local_tensor


def placed_like(tensor: Any, weight: Any) -> Any:
    """`tensor` cut as `weight` is. If it holds partial sums, this adds them up."""
    if not is_sharded(tensor) or tensor.placements == weight.placements:
        return tensor
    return tensor.redistribute(weight.device_mesh, weight.placements)


def gathered(tensor: Any) -> Any:
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def write(target: Any, whole: Any) -> None:
    """Every rank has `whole`, and keeps its own part."""
    from torch.distributed.tensor import distribute_tensor

    part = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    local(target).copy_(local(part))


def reshard(model: Any) -> None:
    """After a forward pass FSDP2 may leave gathered copies in the places of the weights."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def weight_fault(backend: Backend, weight: Any) -> str | None:
    if any(placement.is_partial() for placement in weight.placements):
        return "is a DTensor of partial sums: redistribute it first"
    reason = backend.irregularity(local(weight))
    return reason and f"is a DTensor whose shard cannot be updated in place: {reason}"


def gradient_fault(grad: Any, weight: Any) -> str | None:
    if not is_sharded(weight):
        return "is a DTensor, but the weight is not"
    if not is_sharded(grad):
        return "is a plain tensor, but the weight is a DTensor"
    return None if grad.device_mesh == weight.device_mesh else "is on another device mesh"


def norms(backend: Backend, tensors: Sequence[Any], order: float) -> list[Any]:
    """The norm of each whole tensor, the same on every rank. Some may be plain tensors."""
    tensors = list(map(_summed, tensors))
    found: dict[int, Any] = {}
    for places in _alike(tensors):
        like, chosen = tensors[places[0]], [tensors[place] for place in places]
        if is_sharded(like):
            own = torch.stack(foreach.norms(backend, list(map(local, chosen)), order))
            found.update(zip(places, _across_ranks(like, order, own)))
        else:
            found.update(zip(places, foreach.norms(backend, chosen, order)))
    return [found[place] for place in range(len(tensors))]


def execute(
    backend: Backend,
    code: Code,
    columns: Sequence[Sequence[Any]],
    scalars: Sequence[Any],
    global_norm: Any,
) -> list[Any]:
    """`Backend.execute`, where some of the tensors are DTensors."""
    weights = list(map(_summed, columns[WEIGHT]))
    grads = list(columns[GRADIENT])
    for places in _alike(weights):
        wholes = [weights[place] for place in places]
        chosen = [[column[place] for place in places] for column in columns]
        if is_sharded(wholes[0]):
            shards = [list(map(local, map(placed_like, column, wholes))) for column in chosen]
            combine = partial(_across_ranks, wholes[0], 2)
            results = foreach.execute(backend, code, shards, scalars, global_norm, wholes, combine)
            if GRADIENT not in dict(code.outputs):
                continue
            results = list(map(_as_shard_of, wholes, results))
        else:
            results = backend.execute(code, chosen, scalars, global_norm)
        for place, result in zip(places, results):
            grads[place] = result
    return grads


def ops_offer(backend: Backend) -> Offer:
    return Offer(
        "torch._foreach operations, on this rank's shards",
        lambda job: OpsKernel(backend, replace(job, case=replace(job.case, irregularity=None))),
    )


def local_offer(backend: Backend, offer_for: Callable[[Case], Offer], case: Case) -> Offer:
    """A kernel for plain tensors serves shards too, unless it would take norms of them."""
    if update_program(case.rule, None, case.dtype, simplify=True).code.has_norm:
        raise Unavailable("the rule takes norms of whole tensors, and this rank has shards")
    offer = offer_for(replace(case, irregularity=None))
    return Offer(
        f"{offer.description}, on this rank's shards", partial(_LocalKernel, backend, offer)
    )


class _LocalKernel(Kernel):
    def __init__(self, backend: Backend, offer: Offer, job: Job) -> None:
        self._backend, self._weights = backend, job.weights
        self._filled = [place for place, each in enumerate(job.weights) if local(each).numel()]
        self._clip = None
        if job.clip is not None and clip_program(job.clip).code.has_norm:
            self._clip = clip_program(job.clip)
            job = replace(job, clip=None, grad_dtype=compute_dtype(job.case.dtype))
        self._job = replace(
            job,
            case=replace(job.case, irregularity=None),
            weights=self._shards(job.weights),
            slots=list(map(self._shards, job.slots)),
        )
        self._kernel = offer.bind(self._job) if self._filled else None

    def scalars(self, t: int, lr: float) -> list[float]:
        return [] if self._kernel is None else self._kernel.scalars(t, lr)

    def adopt(self, rule: Rule) -> bool:
        return self._kernel is not None and self._kernel.adopt(rule)

    def run(self, grads: Sequence[Any], scalars: Sequence[Any], global_norm: Any) -> None:
        backend, clip = self._backend, self._clip
        grads = list(map(placed_like, grads, self._weights))
        if clip is not None:
            grads = execute(backend, clip.code, [grads, grads], clip.scalars({}), global_norm)
        if self._kernel is not None:
            shards = list(map(backend.align, self._shards(grads), self._job.weights))
            self._kernel.run(shards, scalars, global_norm)
        backend.mark_written(self._weights)

    def _shards(self, tensors: Sequence[Any]) -> list[Any]:
        return [local(tensors[place]) for place in self._filled]


def _alike(tensors: Sequence[Any]) -> list[list[int]]:
    """The places of tensors that can share a collective."""
    groups = defaultdict(list)
    for place, each in enumerate(tensors):
        key = (each.device_mesh, each.placements, each.device) if is_sharded(each) else None
        groups[key].append(place)
    return list(groups.values())


def _summed(tensor: Any) -> Any:
    if not is_sharded(tensor) or not any(each.is_partial() for each in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)


def _as_shard_of(whole: Any, shard: Any) -> Any:
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        shard, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
    )


def _across_ranks(like: Any, order: float, own: Any) -> Any:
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
