"""Find out whether the ranks of DDP are all about to compute the same update."""

import hashlib
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from tlx_optim.backends.torch import private
from tlx_optim.common.aliases import Tensor, Weight

#: How many values of a tensor are compared, beside its norm.
_SAMPLES = 16
#: For each weight: a weak reference to its `DistributedDataParallel`, or None if it has none.
_wrappers: dict[Weight, Callable[[], torch.nn.Module | None] | None] = WeakIdKeyDictionary()


def groups_of(weights: Sequence[Weight]) -> list[dist.ProcessGroup | None]:
    """For each weight, the ranks that all take this step on a copy of it, if DDP says so."""
    if not all(map(_is_known, weights)):
        modules = private.data_parallel_modules()
        for weight in weights:
            _wrappers[weight] = weakref.ref(modules[id(weight)]) if id(weight) in modules else None
    return list(map(_group_of, weights))


def _is_known(weight: Weight) -> bool:
    if weight not in _wrappers:
        return False
    reference = _wrappers[weight]
    return reference is None or reference() is not None


def _group_of(weight: Weight) -> dist.ProcessGroup | None:
    reference = _wrappers[weight]
    ddp = None if reference is None else reference()
    if ddp is None or private.lets_ranks_differ(ddp) or ddp.process_group.size() == 1:
        return None
    return ddp.process_group


def are_alike(group: dist.ProcessGroup, tensors: Sequence[Tensor], numbers: list[float]) -> bool:
    """Whether all ranks have the same of these, going by norms and samples. It waits for them.

    They may differ after `no_sync`, as in local SGD, or if the gradients did not come through DDP.
    """
    device = tensors[0].device
    floats = [x for x in tensors if x.is_floating_point()]
    parts = [norm.reshape(1) for norm in private.foreach_norm(floats, 2)]
    parts += [x.reshape(-1)[:: max(1, x.numel() // _SAMPLES)] for x in floats]
    summary = torch.cat([x.to(device) for x in parts]).tolist()
    text = repr((summary, numbers, [x.shape for x in tensors]))
    digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
    extremes = torch.tensor([digest, -digest], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=group)
    largest, negated_least = extremes.tolist()
    return largest == -negated_least
