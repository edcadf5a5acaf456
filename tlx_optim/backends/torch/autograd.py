"""Gradients through `.grad`, leaving `.grad` as it was.

`torch.autograd.grad` would be simpler, but data-parallel wrappers do not see it, and so would not
average the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tlx_optim.backends.base import SECOND_PASS
from tlx_optim.backends.recomputation import refuse_reentrant
from tlx_optim.backends.torch import shards


def with_grad_attributes(
    action: Callable[[], None], weights: Sequence[Any], grads: Sequence[Any]
) -> list[Any]:
    """What `action` leaves in `.grad` of each weight, when it finds `grads` there."""
    saved = [weight.grad for weight in weights]
    try:
        for weight, grad in zip(weights, grads):
            weight.grad = grad
        action()
        return [weight.grad for weight in weights]
    finally:
        for weight, grad in zip(weights, saved):
            weight.grad = grad


def backward(
    loss: Any, weights: Sequence[Any], totals: Sequence[Any] | None, *, keep_graph: bool
) -> list[Any]:
    grads = _collect(loss, weights, totals, inputs=list(weights), retain_graph=keep_graph)
    refuse_reentrant(grads, loss.grad_fn, _earlier_nodes, "CheckpointFunction")
    return grads


def _earlier_nodes(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions]


def backward_in_group(loss: Any, weights: Sequence[Any], totals: Sequence[Any] | None) -> list[Any]:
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
        if grad is None and _is_freed(weight):
            raise ValueError(
                "one of these weights is a copy that FSDP2 gathered for the forward pass. "
                "List the model's weights after fully_shard() and before the model is called."
            )
    return grads


def _is_freed(weight: Any) -> bool:
    return (
        not shards.is_sharded(weight) and weight.numel() and not weight.untyped_storage().nbytes()
    )


def _collect(
    loss: Any, weights: Sequence[Any], totals: Sequence[Any] | None, **options: Any
) -> list[Any]:
    nothing = [None] * len(weights)
    if not loss.requires_grad:
        return nothing
    versions = _versions(totals or nothing)
    grads = with_grad_attributes(lambda: loss.backward(**options), weights, totals or nothing)
    if _versions(grads) == versions:
        return nothing
    return [grad if grad is None or _owns_memory(grad) else grad.clone() for grad in grads]


def _versions(grads: Sequence[Any]) -> list[Any]:
    # FSDP2 adds to the shard, which the DTensor's own version does not show.
    return [
        None if grad is None else (id(grad), grad._version, _shard_version(grad)) for grad in grads
    ]


def _shard_version(grad: Any) -> int:
    return (
        shards.local(grad)._version if type(grad) is not Tensor and shards.is_sharded(grad) else 0
    )


def _owns_memory(grad: Any) -> bool:
    """DDP can hand out views of its buckets, which the next backward pass overwrites."""
    if grad.is_sparse or type(grad).__name__ != "Tensor":
        return True
    return grad.untyped_storage().nbytes() == grad.nbytes and not grad._is_view()
