"""Gradients through `.grad`, leaving `.grad` as it was.

`torch.autograd.grad` would be simpler, but data-parallel wrappers do not see it, and so would not
average the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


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
    nothing = [None] * len(weights)
    if not loss.requires_grad:
        return nothing
    versions = _versions(totals or nothing)
    grads = with_grad_attributes(
        lambda: loss.backward(inputs=list(weights), retain_graph=keep_graph),
        weights,
        totals or nothing,
    )
    if _versions(grads) == versions:
        return nothing
    return [grad if grad is None or _owns_memory(grad) else grad.clone() for grad in grads]


def _versions(grads: Sequence[Any]) -> list[Any]:
    return [None if grad is None else (id(grad), grad._version) for grad in grads]


def _owns_memory(grad: Any) -> bool:
    """DDP can hand out views of its buckets, which the next backward pass overwrites."""
    if grad.is_sparse or type(grad).__name__ != "Tensor":
        return True
    return grad.untyped_storage().nbytes() == grad.nbytes and not grad._is_view()
