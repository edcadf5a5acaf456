"""Gradients of a Paddle loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from tlx_optim.backends.base import Backend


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
    grads = paddle.grad(loss, list(weights), retain_graph=keep_graph, allow_unused=True)
    return backend.added_to(totals, grads)
