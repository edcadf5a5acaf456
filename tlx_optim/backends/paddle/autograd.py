"""Gradients of a Paddle loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from tlx_optim.backends.base import SECOND_PASS, Backend
from tlx_optim.backends.paddle.replicas import in_group
from tlx_optim.backends.recomputation import refuse_reentrant


def backward(
    backend: Backend,
    loss: Any,
    weights: Sequence[Any],
    totals: Sequence[Any] | None,
    *,
    keep_graph: bool,
) -> list[Any]:
    if loss.stop_gradient:
        return [None] * len(weights)
    if in_group():
        return _backward_in_group(backend, loss, weights, totals or [None] * len(weights))
    grads = paddle.grad(loss, list(weights), retain_graph=keep_graph, allow_unused=True)
    refuse_reentrant(grads, loss.grad_fn, lambda node: node.next_functions, "Recompute")
    return backend.added_to(totals, grads)


def _backward_in_group(
    backend: Backend, loss: Any, weights: Sequence[Any], totals: Sequence[Any]
) -> list[Any]:
    """Through `.grad`, since DataParallel does not see `paddle.grad`.

    The totals go in first, so that what was summed under `no_sync` is averaged with the rest.
    Sparse ones cannot, and need not: Paddle has no `no_sync` for them.
    """
    sparse = [total if total is not None and total.is_selected_rows() else None for total in totals]
    reached = []

    def contiguous(grad: Any) -> Any:
        # The reducer silently leaves other gradients unaveraged, such as that of `x @ w.T`.
        reached.append(True)
        return grad.contiguous() if grad.is_dense() else None

    saved = _take_grads(weights)
    hooks = [weight.register_hook(contiguous) for weight in weights]
    try:
        _put_grads(weights, [None if t is s else t for t, s in zip(totals, sparse)])
        loss.backward()
    except SystemError as error:
        if "backward twice" not in str(error):
            raise
        raise RuntimeError(SECOND_PASS) from error
    finally:
        for hook in hooks:
            hook.remove()
        grads = _take_grads(weights)
        _put_grads(weights, saved)
    if not reached and any(total is not None for total in totals):
        return [None] * len(weights)
    return backend.added_to(sparse, grads)


def _take_grads(weights: Sequence[Any]) -> list[Any]:
    # Copies: clearing empties every alias, and the reducer uses its buffers again.
    with paddle.no_grad():
        grads = [None if each.grad is None else paddle.scale(each.grad) for each in weights]
    for weight in weights:
        weight.clear_gradient(False)
    return grads


def _put_grads(weights: Sequence[Any], grads: Sequence[Any]) -> None:
    for weight, grad in zip(weights, grads):
        if grad is not None:
            weight.grad = grad
