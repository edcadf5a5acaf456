"""Our optimizer as a `mindspore.nn.Optimizer`."""

import inspect
from collections.abc import Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import nn

from tlx_optim import arguments
from tlx_optim.backends.mindspore.saved_state import SavedState
from tlx_optim.backends.registry import get_backend
from tlx_optim.interop.takeover import as_written
from tlx_optim.interop.trainer import Driver, to_native_step
from tlx_optim.optimizer import Optimizer
from tlx_optim.step.fronts import Front
from tlx_optim.step.update import unscaled


class MindSporeOptimizer(nn.Optimizer, Front):
    """Callbacks read and assign the `learning_rate` parameter. Each call passes an edit on."""

    _shown: Any

    def __init__(self, driver: Driver) -> None:
        if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
            raise RuntimeError(
                "to_native needs MindSpore's PYNATIVE_MODE: its update is Python code, which "
                "GRAPH_MODE would not run on each step. The network may still use mindspore.jit."
            )
        super().__init__(0.0, [weight for weight in driver.weights() if weight.requires_grad])
        self._driver, self._saved = driver, SavedState(driver)
        self._show(loaded=True)
        driver.attach(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_driver" in vars(self):
            self._driver.refuse_hyperparameter(name)
        super().__setattr__(name, value)

    @property
    def wrapped(self) -> Optimizer:
        """The tlx_optim optimizer that does the updates."""
        return self._driver.optimizer

    def construct(self, gradients: Sequence[Any]) -> bool:
        to_native_step(self, gradients)
        return True

    def _update(self, gradients: Sequence[Any]) -> None:
        if len(gradients) != len(self.parameters):
            raise ValueError(
                f"got {len(gradients)} gradients for {len(self.parameters)} parameters"
            )
        if (scale := self._loss_scale()) != 1:
            with (backend := get_backend("mindspore")).updating():
                gradients = unscaled(backend, gradients, self.parameters, scale)
        by_weight, weights = dict(zip(map(id, self.parameters), gradients)), self._driver.weights()
        if left_out := [x.name for x in weights if x.requires_grad and id(x) not in by_weight]:
            self.wrapped._stepper.doubts.warn_once(
                "left out",
                f"{left_out[0]} was added or thawed after to_native, so the trainer takes no "
                "gradient for it. Call to_native again, and build a new Model with the result.",
            )
        self._driver.update([by_weight.get(id(weight)) for weight in weights], weights)

    def _loss_scale(self) -> float:
        """What the gradients have been multiplied by.

        A fixed loss scale is the `sens` of the cell that calls this one. That cell leaves the
        division to the optimizer, and does not tell it the number.
        """
        if self.loss_scale != 1:
            return arguments.real("loss_scale", self.loss_scale, above=0)
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            # Only a method can be the cell's, and reading a frame's locals is slow.
            caller = frame.f_code.co_name == "construct" and frame.f_locals.get("self")
            if isinstance(caller, nn.TrainOneStepCell):
                return float(caller.sens)
        return 1.0

    def _take_edits(self) -> None:
        restored = self._saved.take_edits(self.global_step)
        rate = self.learning_rate.asnumpy()
        # A checkpoint brings back the rate along with the schedule that gave it.
        if rate != self._shown and not (restored and callable(self.wrapped.lr)):
            self._driver.set_lr(as_written(rate))
        self._shown = np.float32(rate)
        if restored:
            self._show()

    def _show(self, loaded: bool = False) -> None:
        self._shown = np.float32(self.wrapped._recipe.settings.current_lr())
        get_backend("mindspore").write(self.learning_rate, np.array(self._shown))
        self._saved.show(self)


wrap = MindSporeOptimizer
