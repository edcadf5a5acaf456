"""Gradients of a MindSpore loss."""

from contextlib import AbstractContextManager
from typing import Any

from mindspore import ops

from tlx_optim.backends.mindspore import private
from tlx_optim.backends.mindspore.memory import MindSporeMemory
from tlx_optim.common.aliases import Grads, Weights


class MindSporeAutodiff(MindSporeMemory):
    def recording(self) -> AbstractContextManager[Any]:
        self.written = {}
        return private.recording()

    def gradients(
        self, loss: Any, weights: Weights, scale: Any = None, totals: Grads | None = None
    ) -> tuple[Any, list[Any]]:
        if not callable(loss):
            self.bump_versions()
        try:
            with private.recording():
                value = self.check_loss(loss() if callable(loss) else loss)
            if not private.was_recorded(value):
                return value, [None] * len(weights)
            seed = None if scale is None else ops.full(value.shape, scale, dtype=value.dtype)
            grads = private.backward(value, weights, seed, keep_graph=not callable(loss))
        except RuntimeError as error:
            if "top_cell" not in str(error):
                raise
            raise RuntimeError(
                "MindSpore differentiates a cell with recompute() only in its own "
                "value_and_grad: use that, and pass its gradients to apply_gradients()"
            ) from error
        return value, self.added_to(totals, grads)
