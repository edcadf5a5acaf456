"""Find out whether the ranks of DDP are all about to compute the same update.

Nothing obliges them to: a rank may train on alone, take local steps, or update only some weights.
A collective that one rank misses would hang the others, so `in_step` decides without one.
"""

import hashlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from tlx_optim.backends.torch import private
from tlx_optim.common.aliases import Tensor, Weight

#: How many values of a tensor are compared, beside its norm.
_SAMPLES = 16
#: How often this rank has announced each set of weights.
_announced: Counter[str] = Counter()


class _Announcement:
    """Weights of one DDP wrapper that had their first step together.

    The rank counts itself in the group's store. By the end of the next averaged backward pass every
    rank is past that step, so all then read the same count.
    """

    def __init__(self, ddp: torch.nn.Module, name: str) -> None:
        self.wrapper, self.group = weakref.ref(ddp), ddp.process_group
        _announced[name] += 1
        self._key = f"tlx_optim/{name}/{_announced[name]}"
        self._is_unanimous: bool | None = None
        private.store_of(self.group).add(self._key, 1)

    def is_unanimous(self, like: Tensor) -> bool:
        if self._is_unanimous is None:
            like.new_zeros(()).item()  # On a GPU, the backward pass may so far only be queued.
            count = private.store_of(self.group).add(self._key, 0)
            self._is_unanimous = count == self.group.size()
        return self._is_unanimous


#: The announcement of each weight, or None if DDP does not hold it.
_announcements: dict[Weight, _Announcement | None] = WeakIdKeyDictionary()
#: For each weight, the mark of the last averaged backward pass before its previous step.
_last_pass: dict[Weight, int] = WeakIdKeyDictionary()


def groups_of(weights: Sequence[Weight]) -> list[dist.ProcessGroup | None]:
    """For each weight, the ranks that DDP keeps its copies on."""
    new = [weight for weight in weights if not _is_known(weight)]
    if new:
        _announce(new)
    return [each and each.group for each in map(_announcements.get, weights)]


def _is_known(weight: Weight) -> bool:
    found = _announcements.get(weight)
    return weight in _announcements and (found is None or found.wrapper() is not None)


def _announce(weights: list[Weight]) -> None:
    wrappers, held = private.data_parallel_places(), defaultdict(list)
    for weight in weights:
        _announcements[weight] = None
        _last_pass.pop(weight, None)
        if len(wrappers.get(id(weight), ())) == 1:
            ((ddp, place),) = wrappers[id(weight)]
            held[ddp].append((place, weight))
    for ddp, found in held.items():
        # It tells this step from those of any earlier run in the process.
        moment = private.collective_count(ddp.process_group)
        if moment is not None and ddp.process_group.size() > 1:
            which = _digest(sorted((place, weight.shape) for place, weight in found))
            announcement = _Announcement(ddp, f"{ddp.process_group.group_name}/{moment}/{which}")
            for _, weight in found:
                _announcements[weight] = announcement


def in_step(weights: Sequence[Weight]) -> bool:
    """Whether every rank is taking this step. Call it once in each, after `groups_of`.

    That is so if all ranks update these weights, and DDP has averaged since their previous step.
    """
    passes, is_fresh = {}, True
    for weight in weights:
        announcement = _announcements[weight]
        assert announcement is not None
        if announcement not in passes:
            ddp = announcement.wrapper()
            is_fresh &= ddp is not None and not private.lets_ranks_differ(ddp)
            passes[announcement] = 0 if ddp is None else private.last_averaged_pass(ddp)
        is_fresh &= _last_pass.get(weight) not in (None, passes[announcement])
        _last_pass[weight] = passes[announcement]
    return is_fresh and all(each.is_unanimous(weights[0]) for each in passes)


def are_alike(group: dist.ProcessGroup, tensors: Sequence[Tensor], numbers: list[float]) -> bool:
    """Whether all ranks have the same of these, going by norms and samples. It waits for them.

    They differ after local steps, or if a hook has changed the gradients on some rank.
    """
    device = tensors[0].device
    floats = [x for x in tensors if x.is_floating_point()]
    parts = [norm.reshape(1) for norm in private.foreach_norm(floats, 2)]
    parts += [x.reshape(-1)[:: max(1, x.numel() // _SAMPLES)] for x in floats]
    summary = torch.cat([x.to(device) for x in parts]).tolist()
    digest = _digest((summary, numbers, [x.shape for x in tensors]))
    extremes = torch.tensor([digest, -digest], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=group)
    largest, negated_least = extremes.tolist()
    return largest == -negated_least


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "little")
