"""Our optimizer as a `paddle.optimizer.Optimizer`."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from tlx_optim.interop.trainer import OWN_STATE, Driver, own_state, to_native_step

_SCHEDULER = "LR_Scheduler"


class PaddleOptimizer(paddle.optimizer.Optimizer):
    def __init__(self, driver: Driver) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("to_native needs Paddle's dynamic mode: call disable_static()")
        super().__init__(0.0, driver.weights())
        self._driver = driver

    @property
    def _learning_rate(self) -> Any:
        """Paddle's callbacks step this if it is a scheduler of Paddle's, and set it if a float."""
        optimizer = self._driver.optimizer
        return optimizer.lr if isinstance(optimizer.lr, LRScheduler) else optimizer.current_lr

    @_learning_rate.setter
    def _learning_rate(self, lr: Any) -> None:
        if hasattr(self, "_driver"):
            self._driver.set_lr(lr)

    def step(self) -> None:
        to_native_step(self)

    def _update(self) -> None:
        # A GradScaler leaves it to the optimizer to skip a step that overflowed.
        if not self._get_auxiliary_var("found_inf"):
            self._driver.update([weight._grad_ivar() for weight in self._driver.weights()])

    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[None, list[tuple[Any, Any]]]:
        """Apply the gradients that `loss.backward()` has left, as Paddle's optimizers do."""
        if any(each is not None for each in (startup_program, parameters, no_grad_set)):
            raise ValueError("minimize() takes only the loss: params= gives the weights")
        self.step()
        pairs = [(weight, weight._grad_ivar()) for weight in self._driver.weights()]
        return None, [pair for pair in pairs if pair[1] is not None]

    def clear_grad(self, set_to_zero: bool = True) -> None:
        for weight in self._driver.weights():
            if not weight.stop_gradient:
                weight.clear_gradient(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        state = {OWN_STATE: self._driver.optimizer.state_dict()}
        if isinstance(self._learning_rate, LRScheduler):
            state[_SCHEDULER] = self._learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        commit = self._driver.optimizer._prepare_load(own_state(state_dict, "Paddle"), None)
        if isinstance(self._learning_rate, LRScheduler):
            if _SCHEDULER not in state_dict:
                raise ValueError("lr is a scheduler of Paddle's here, and was not in the saved run")
            self._learning_rate.set_state_dict(state_dict[_SCHEDULER])
        commit()


wrap = PaddleOptimizer
