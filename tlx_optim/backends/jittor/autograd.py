"""Gradients, with None where Jittor would make up zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jittor as jt


def gradients(loss: Any, weights: Sequence[Any], *, keep_graph: bool) -> list[Any]:
    """Gradients that have no history, and are not computed yet."""
    # Jittor makes the zeros last, in the order of the targets, and numbers its variables as it
    # makes them. So the zeros for a target that is surely unused divide the two kinds.
    with jt.flag_scope(log_silent=1):
        divider, *grads = jt.grad(loss, [jt.empty((2,)), *weights], keep_graph)
    return [grad.stop_grad() if grad.id < divider.id else None for grad in grads]
