"""Gradients through `.grad`, leaving `.grad` as it was.

`torch.autograd.grad` would be simpler, but data-parallel wrappers do not see it, and so would not
average the gradients.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tlx_optim.backends.recomputation import Node, refuse_reentrant
from tlx_optim.backends.torch import private, shards
from tlx_optim.backends.torch.memory import is_freed
from tlx_optim.backends.torch.shards import any_sharded, in_group
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Tensor, Weight, Weights
from tlx_optim.interface.backend import BEFORE_THE_AVERAGE, SECOND_PASS, Backend

_HALF = (torch.float16, torch.bfloat16)


class TorchAutodiff(Backend):
    hands_over_gradients = uses_grad_attributes = True

    def gradients_enabled(self) -> AbstractContextManager[object]:
        return torch.enable_grad()

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        with torch.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            scaled = value if scale is None else value * scale
        if totals and all(map(is_, totals, repeat(None))):
            totals = None
        # Autograd adds in place, which saves memory, but only in the weight's own dtype.
        adds_in_float32 = any(
            x is not None and w.dtype in _HALF for x, w in zip(totals or (), weights)
        )
        if in_group():
            _forget_ended_sums(weights, totals)
            backward = partial(_backward_in_group, scaled, weights)
            if totals is not None and adds_in_float32:
                return value, list(_sum_in_float32(backward, weights, totals))
            return value, backward(totals)
        # The caller who holds the loss may differentiate it again, as the two halves of a GAN do.
        options = {"inputs": list(weights), "retain_graph": not callable(loss)}
        grads = _collect(scaled, weights, None if adds_in_float32 else totals, **options)
        grads = self.added_to(totals, grads) if adds_in_float32 else grads
        refuse_reentrant(grads, scaled.grad_fn, _earlier_nodes, "CheckpointFunction")
        return value, grads

    def hand_over(
        self, loss: Loss, weights: Weights, take: Callable[[int, Gradient], None]
    ) -> Tensor:
        if in_group() and (torch.distributed.get_world_size() > 1 or any_sharded(weights)):
            raise RuntimeError(BEFORE_THE_AVERAGE)
        with torch.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
        refuse_reentrant([None], value.grad_fn, _earlier_nodes, "CheckpointFunction")

        def when_ready(place: int, weight: Weight) -> None:
            grad, weight.grad = weight.grad, None
            if grad is not None:
                take(place, grad)

        with ExitStack() as hooks:
            for place, weight in enumerate(weights):
                hooks.enter_context(
                    weight.register_post_accumulate_grad_hook(partial(when_ready, place))
                )
            _collect(value, weights, None, inputs=list(weights))
        return value

    def gradient_versions(self, totals: Grads) -> object:
        return _versions(totals)

    def has_grad_attributes(self, weights: Weights) -> bool:
        grads = [each.grad for each in weights if each.is_leaf and each.grad is not None]
        # Asking a whole DTensor would take a collective.
        grads = [shards.local(grad) if shards.is_sharded(grad) else grad for grad in grads]
        return any(
            (private.sparse_values(grad) if grad.is_sparse else grad).any() for grad in grads
        )

    def take_grad_attributes(self, weights: Weights) -> list[Gradient]:
        grads = list(map(attrgetter("grad"), weights))
        self.set_grad_attributes(weights, [None] * len(weights))
        return grads

    def set_grad_attributes(self, weights: Weights, grads: Grads) -> None:
        for weight, grad in zip(weights, grads):
            weight.grad = grad

    def fills_other_grad_attributes(self, handing_over: bool) -> bool:
        return in_group()

    def unless_edited(self, exact: Gradient, shown: Gradient) -> Gradient:
        if not (exact.is_sparse or shown.is_sparse):
            return super().unless_edited(exact, shown)
        is_same = exact.is_sparse == shown.is_sparse and torch.equal(
            private.sparse_values(exact).to(shown.dtype), private.sparse_values(shown)
        )
        return exact if is_same else shown.to(exact.dtype)

    def widened(self, grad: Gradient) -> Gradient:
        return grad.float() if grad.dtype in _HALF else grad

    def add_gradients(self, a: Tensor, b: Tensor) -> Gradient:
        return b + a if a.is_sparse else a + b

    def edit_grad_attributes(
        self, hook: Callable[[], None], weights: Weights, grads: Grads
    ) -> list[Gradient]:
        copies = [grad.to(weight.dtype, copy=True) for grad, weight in zip(grads, weights)]
        return _with_grad_attributes(hook, weights, copies)


def _with_grad_attributes(
    action: Callable[[], None], weights: Weights, grads: Grads
) -> list[Gradient]:
    """Run `action` with `grads` in `.grad`, return what it leaves there, and restore `.grad`."""
    restoring = map(setattr, weights, repeat("grad"), [weight.grad for weight in weights])
    try:
        for weight, grad in zip(weights, grads):
            weight.grad = grad
        action()
        # No comprehension: on Python 3.12, Ctrl-C inside one can skip the `finally`.
        left = list(map(attrgetter("grad"), weights))
        # Here too, so that Ctrl-C cannot fall between the backward pass and the restoring.
        list(restoring)
    finally:
        list(restoring)
    return left


def _earlier_nodes(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions]


def _backward_in_group(loss: Tensor, weights: Weights, totals: Grads | None) -> list[Gradient]:
    """A whole backward pass, and only one for each forward pass, as DDP and FSDP2 need.

    With `inputs=`, DDP would wait for the other weights and average nothing, and FSDP2's weights
    are not in the graph at all. DDP would not average a second pass over a kept graph either.
    """
    try:
        grads = _collect(loss, weights, totals)
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise
        raise RuntimeError(SECOND_PASS) from error
    for weight, grad in zip(weights, grads):
        if grad is None and is_freed(weight):
            raise ValueError(
                "one of these weights is a copy that FSDP2 gathered for the forward pass. "
                "List the model's weights after fully_shard() and before the model is called."
            )
    return grads


def _collect(
    loss: Tensor, weights: Weights, totals: Grads | None, **options: Any
) -> list[Gradient]:
    """`totals` plus the gradients of `loss`; all None if it reaches none of the weights."""
    nothing = [None] * len(weights)
    if not loss.requires_grad:
        return nothing
    versions = totals and _versions(totals)
    grads = _with_grad_attributes(lambda: loss.backward(**options), weights, totals or nothing)
    if totals and _versions(grads) == versions:
        return nothing
    return [grad if grad is None or _owns_memory(grad) else grad.clone() for grad in grads]


def _versions(grads: Grads) -> list[object]:
    # FSDP2 adds to the shard, which the DTensor's own version does not show.
    return [
        None if grad is None else (id(grad), private.version_of(grad), _shard_version(grad))
        for grad in grads
    ]


def _shard_version(grad: Gradient) -> int:
    sharded = type(grad) is not torch.Tensor and shards.is_sharded(grad)
    return private.version_of(shards.local(grad)) if sharded else 0


def _owns_memory(grad: Gradient) -> bool:
    """DDP can hand out views of its buckets, which the next backward pass overwrites."""
    if grad.is_sparse or type(grad).__name__ != "Tensor":
        return True
    return grad.untyped_storage().nbytes() == grad.nbytes and not private.is_view(grad)


# Sum the gradients of half-precision weights in float32, in a process group.
#
# DDP averages `.grad`, which has the weight's dtype, and under `no_sync` it does not. So what the
# ranks may not yet have averaged has to pass through `.grad`, and the rest of a sum stays outside.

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


def _sum_in_float32(
    backward: Callable[[Grads], list[Gradient]], weights: Weights, totals: Grads
) -> Grads:
    """`backward` adds the loss's gradients to those that it is given, in their weights' dtypes."""
    passed, sums, sharded = list(totals), {}, []
    with ExitStack() as hooks:
        for place, (weight, total) in enumerate(zip(weights, totals)):
            if total is None or weight.dtype not in _HALF:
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


def _forget_ended_sums(weights: Weights, totals: Grads | None) -> None:
    """Drop what was kept for the sums that have ended."""
    for place, weight in enumerate(weights if _averaged else ()):
        if totals is None or totals[place] is None:
            _averaged.pop(weight, None)
