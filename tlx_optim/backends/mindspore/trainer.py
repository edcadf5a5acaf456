"""Our optimizer as a `mindspore.nn.Optimizer`."""

from collections.abc import Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import nn

from tlx_optim.backends.registry import get_backend
from tlx_optim.interop.takeover import as_written
from tlx_optim.interop.trainer import Driver, to_native_step


class MindSporeOptimizer(nn.Optimizer):
    """Callbacks read and assign the `learning_rate` parameter. Each call passes an edit on."""

    _shown: Any

    def __init__(self, driver: Driver) -> None:
        if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
            raise RuntimeError(
                "to_native needs MindSpore's PYNATIVE_MODE: its update is Python code, which "
                "GRAPH_MODE would not run on each step. The network may still use mindspore.jit."
            )
        super().__init__(0.0, [weight for weight in driver.weights() if weight.requires_grad])
        self._driver = driver
        self._show()

    def construct(self, gradients: Sequence[Any]) -> bool:
        to_native_step(self, gradients)
        return True

    def _update(self, gradients: Sequence[Any]) -> None:
        if len(gradients) != len(self.parameters):
            raise ValueError(
                f"got {len(gradients)} gradients for {len(self.parameters)} parameters"
            )
        if (rate := self.learning_rate.asnumpy()) != self._shown:
            self._driver.set_lr(as_written(rate))
            self._shown = np.float32(rate)
        by_weight = dict(zip(map(id, self.parameters), gradients))
        self._driver.update([by_weight.get(id(weight)) for weight in self._driver.weights()])
        self._show()

    def _show(self) -> None:
        optimizer, backend = self._driver.optimizer, get_backend("mindspore")
        self._shown = np.float32(optimizer.current_lr)
        backend.write(self.learning_rate, np.array(self._shown))
        backend.write(self.global_step, np.array([optimizer.iterations], np.int32))


wrap = MindSporeOptimizer
