"""Our optimizer as a `mindspore.nn.Optimizer`."""

import inspect
from typing import Any

import mindspore
import numpy as np
from mindspore import nn

from tlx_optim.adapters.mindspore.saved_state import SavedState
from tlx_optim.adapters.takeover import as_written
from tlx_optim.adapters.trainer import Driver, NativeAdapter, to_native_step
from tlx_optim.backends.mindspore import private
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Grads
from tlx_optim.interface.registry import get_backend
from tlx_optim.state.store import Edit
from tlx_optim.step.pipeline import unscaled


class MindSporeOptimizer(nn.Optimizer, NativeAdapter):
    """What `to_native` gives for MindSpore. Callbacks may read and assign `learning_rate`."""

    _shown: np.float32
    _was_told_loss_scale = False

    def __init__(self, driver: Driver) -> None:
        if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
            raise RuntimeError(
                "to_native needs MindSpore's PYNATIVE_MODE: its update is Python code, which "
                "GRAPH_MODE would not run on each step. The network may still use mindspore.jit."
            )
        super().__init__(0.0, [weight for weight in driver.store.params if weight.requires_grad])
        self._driver, self._saved = driver, SavedState(driver)
        with driver.store.edit(sync=False) as edit:
            self._show(edit, loaded=True)
        driver.store.attach(self)

    def __setattr__(self, name: str, value: object) -> None:
        if "_driver" in vars(self):
            self._driver.refuse_hyperparameter(name)
            if name == "loss_scale":
                self._was_told_loss_scale = True
        super().__setattr__(name, value)

    def construct(self, gradients: Grads) -> bool:
        to_native_step(self, gradients)
        return True

    def _update(self, edit: Edit, gradients: Grads) -> None:
        if len(gradients) != len(self.parameters):
            raise ValueError(
                f"got {len(gradients)} gradients for {len(self.parameters)} parameters"
            )
        scale, backend = self._loss_scale(), get_backend("mindspore")
        if scale != 1:
            with backend.updating():
                gradients = unscaled(backend, gradients, self.parameters, scale)
        by_weight, weights = dict(zip(map(id, self.parameters), gradients)), self._store.params
        left_out = [x.name for x in weights if x.requires_grad and id(x) not in by_weight]
        if left_out:
            raise ValueError(
                f"{left_out[0]} was added or unfrozen after to_native, so the trainer takes no "
                "gradient for it. Call to_native again, and build a new Model with the result."
            )
        self._driver.update([by_weight.get(id(weight)) for weight in weights], weights)

    def _loss_scale(self) -> float:
        """What the gradients have been multiplied by.

        A fixed loss scale is the `sens` of the cell that calls this one. That cell leaves the
        division to the optimizer, and does not tell it the number.
        """
        if self._was_told_loss_scale:
            return arguments.real("loss_scale", self.loss_scale, above=0)
        cell = _caller("construct", nn.TrainOneStepCell)
        sens = 1.0 if cell is None else float(cell.sens)
        if sens <= 1:  # No loss scale is below 1.
            return 1.0
        model = _caller("train", mindspore.train.Model) or _caller("fit", mindspore.train.Model)
        if model is None or not private.has_loss_scale_manager(model):
            raise ValueError(
                f"the training cell's sens={sens:g} may be a loss scale, which must be divided "
                f"out. Set optimizer.loss_scale to {sens:g} if it is one, and to 1 if it is not."
            )
        return sens

    def _take_edits(self, edit: Edit) -> None:
        restored = self._saved.take_edits(edit, self.global_step)
        rate = self.learning_rate.asnumpy()
        # A checkpoint brings back the rate along with the schedule that gave it.
        if rate != self._shown and not (restored and callable(self._store.settings.lr)):
            self._driver.set_lr(edit, as_written(rate))
        self._shown = np.float32(rate)
        if restored:
            self._show(edit)

    def _show(self, edit: Edit, loaded: bool = False) -> None:
        self._shown = np.float32(self._store.settings.current_lr())
        get_backend("mindspore").write(self.learning_rate, np.array(self._shown))
        self._saved.show(edit, self)


def _caller(method: str, kind: type) -> Any:
    """The innermost object of `kind` whose `method` is running, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        # The name first, as reading a frame's locals is slow.
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


wrap = MindSporeOptimizer
