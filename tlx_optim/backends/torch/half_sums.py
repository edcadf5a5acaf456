"""Sum the gradients of half-precision weights in float32, in a process group.

DDP averages `.grad`, which has the weight's dtype, and under `no_sync` it does not. So what the
ranks may not yet have averaged has to pass through `.grad`, while the rest of a sum stays outside.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tlx_optim.backends.torch import private, shards
from tlx_optim.common.aliases import Gradient, Grads, Tensor, Weight, Weights

HALF = (torch.float16, torch.bfloat16)
#: For each weight, its sum after the last pass that DDP averaged. It is the same on all ranks.
_averaged = WeakIdKeyDictionary()


class _HalfSum:
    """One weight's float32 sum, during one backward pass."""

    def __init__(self, weight: Weight, total: Tensor) -> None:
        self._weight, self._outside = weight, _averaged.get(weight, 0)
        self._own = total.float() - self._outside
        self.passed = self._own.to(weight.dtype)
        self._local = self.passed, private.version_of(self.passed)

    def watch(self, hooks: ExitStack) -> None:
        def add(grad: Tensor) -> None:
            self._own += grad

        def note(weight: Weight) -> None:
            self._local = weight.grad, private.version_of(weight.grad)

        hooks.enter_context(self._weight.register_hook(add))
        hooks.enter_context(self._weight.register_post_accumulate_grad_hook(note))

    def result(self, grad: Tensor) -> Tensor:
        local, version = self._local
        if grad is local and private.version_of(grad) == version:  # DDP has left it alone.
            return self._own + self._outside
        total = grad.float() + self._outside
        _averaged[self._weight] = total.to(grad.dtype)
        return total


def summed(backward: Callable[[Grads], list[Gradient]], weights: Weights, totals: Grads) -> Grads:
    """`backward` adds the loss's gradients to those that it is given, in their weights' dtypes."""
    passed, sums, sharded = list(totals), {}, []
    with ExitStack() as hooks:
        for place, (weight, total) in enumerate(zip(weights, totals)):
            if total is None or weight.dtype not in HALF:
                continue
            if shards.is_sharded(weight):  # FSDP2 keeps what it has not yet averaged itself.
                passed[place] = None
                sharded.append(place)
            elif total.is_sparse:
                passed[place] = total.to(weight.dtype)
            else:
                sums[place] = _HalfSum(weight, total)
                sums[place].watch(hooks)
                passed[place] = sums[place].passed
        grads = backward(passed)
    for place, each in sums.items():
        grads[place] = None if grads[place] is None else each.result(grads[place])
    for place in sharded:
        grads[place] = None if grads[place] is None else totals[place].float() + grads[place]
    return grads


def forget(weights: Weights, totals: Grads | None) -> None:
    """Drop what was kept for the sums that have ended."""
    for place, weight in enumerate(weights if _averaged else ()):
        if totals is None or totals[place] is None:
            _averaged.pop(weight, None)
