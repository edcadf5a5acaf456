"""Gradients, with None where Jittor would make up zeros."""

from contextlib import AbstractContextManager
from typing import Any

import jittor as jt

from tlx_optim.backends.jittor.replicas import JittorReplicas
from tlx_optim.backends.jittor.variables import flat
from tlx_optim.common.aliases import Gradient, Grads, Tensor, Weights


class JittorAutodiff(JittorReplicas):
    def gradients_enabled(self) -> AbstractContextManager[Any]:
        return jt.enable_grad()

    def gradients(
        self, loss: Any, weights: Weights, scale: Any = None, totals: Grads | None = None
    ) -> tuple[Any, list[Any]]:
        with jt.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            scaled = value if scale is None else value * scale
            # The caller who holds the loss may differentiate it again.
            grads = _gradients(scaled, weights, keep_graph=not callable(loss))
        # Computed now, or else each accumulated batch would add its graph to the queue.
        jt.sync([value, *(grad for grad in grads if grad is not None)])
        grads = self.added_to(totals, self.agreed(grads, weights))
        return value, grads

    def add_gradients(self, a: Tensor, b: Tensor) -> Any:
        with self.updating():
            return (flat(a) + flat(b)).reshape(a.shape).sync()

    def unscale(self, grad: Gradient, scale: Any, dtype: str) -> Any:
        return super().unscale(flat(grad), scale, dtype).reshape(grad.shape)


def _gradients(loss: Any, weights: Weights, *, keep_graph: bool) -> list[Any]:
    """Gradients that have no history, and are not computed yet."""
    # Jittor makes the zeros last, in the order of the targets, and numbers its variables as it
    # makes them. So the zeros for a target that is surely unused divide the two kinds.
    with jt.flag_scope(log_silent=1):
        divider, *grads = jt.grad(loss, [jt.empty((2,)), *weights], keep_graph)
    return [grad.stop_grad() if grad.id < divider.id else None for grad in grads]
