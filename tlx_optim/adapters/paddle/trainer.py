"""Our optimizer as a `paddle.optimizer.Optimizer`."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from tlx_optim.adapters.trainer import OWN_STATE, Driver, NativeAdapter, own_state, to_native_step
from tlx_optim.backends.paddle import private
from tlx_optim.common.aliases import Gradient, Weight
from tlx_optim.interface.registry import get_backend
from tlx_optim.state.store import Edit
from tlx_optim.step.checks import check_weight_settings

_Pairs = Sequence[tuple[Weight, Gradient]]

_SCHEDULER = "LR_Scheduler"
#: Attributes of every Paddle optimizer that this one would not act on, and ours for the same.
_UNUSED = {"_grad_clip": "grad_clip", "regularization": "weight_decay"}


class PaddleOptimizer(paddle.optimizer.Optimizer, NativeAdapter):
    """What `to_native` gives for Paddle."""

    def __init__(self, driver: Driver) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("to_native needs Paddle's dynamic mode: call disable_static()")
        super().__init__(0.0, driver.store.params)
        self._driver = driver
        driver.store.attach(self)

    def __setattr__(self, name: str, value: object) -> None:
        if "_driver" in vars(self):
            if name in _UNUSED and value is not None:
                raise ValueError(
                    f"{name} has no effect here: set optimizer.wrapped.{_UNUSED[name]}"
                )
            self._driver.refuse_hyperparameter(name)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._store.attach(self)

    @property
    def _learning_rate(self) -> LRScheduler | float:
        """Paddle's callbacks step this if it is a scheduler of Paddle's, and set it if a float."""
        optimizer = self._driver.optimizer
        return optimizer.lr if isinstance(optimizer.lr, LRScheduler) else optimizer.current_lr

    @_learning_rate.setter
    def _learning_rate(self, lr: object) -> None:
        if hasattr(self, "_driver"):
            with self._store.edit() as edit:
                self._driver.set_lr(edit, lr)

    def step(self) -> None:
        weights = self._store.params
        to_native_step(self, list(map(_gradient, weights)), weights)

    def apply_gradients(self, params_grads: _Pairs) -> None:
        if params_grads:
            weights, grads = zip(*params_grads)
            to_native_step(self, grads, weights)

    def _apply_optimize(
        self, loss: object, startup_program: object, params_grads: _Pairs, param_group_idx: int = 0
    ) -> None:
        """Paddle's wrappers of an optimizer call this with the pairs that they have collected."""
        self.apply_gradients(params_grads)

    def _add_param_group(self, param_group: object) -> None:
        raise ValueError(
            "_add_param_group has no effect here: use optimizer.wrapped.add_param_group"
        )

    def _update(self, edit: Edit, grads: Sequence[Gradient], weights: Sequence[Weight]) -> None:
        # A GradScaler leaves it to the optimizer to skip a step that overflowed.
        if not self._get_auxiliary_var("found_inf"):
            records = self._store.records.values()
            trained = (record for record in records if not record.weight.stop_gradient)
            check_weight_settings(get_backend("paddle"), self._store.recipe, trained)
            self._driver.update(grads, weights)

    def _take_edits(self, edit: Edit) -> None:
        """Takes the rate that a `ParamAttr` has left on a weight, as Paddle does on each step."""
        edit.take_weight_rates(get_backend("paddle"))

    def _show(self, edit: Edit, loaded: bool = False) -> None:
        # A GradScaler unscales the gradients of these.
        if len(self._parameter_list) != len(self._store.records):
            self._parameter_list[:] = self._store.params

    def minimize(
        self,
        loss: object,
        startup_program: object = None,
        parameters: object = None,
        no_grad_set: object = None,
    ) -> tuple[None, _Pairs]:
        """Apply the gradients that `loss.backward()` has left, as Paddle's optimizers do."""
        if any(each is not None for each in (startup_program, parameters, no_grad_set)):
            raise ValueError("minimize() takes only the loss: params= gives the weights")
        self.step()
        pairs = [(weight, _gradient(weight)) for weight in self._store.params]
        return None, [pair for pair in pairs if pair[1] is not None]

    def clear_grad(self, set_to_zero: bool = True) -> None:
        for weight in self._store.params:
            if not weight.stop_gradient:
                weight.clear_gradient(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        state = {OWN_STATE: self._driver.optimizer.state_dict()}
        if isinstance(self._learning_rate, LRScheduler):
            state[_SCHEDULER] = self._learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        commit = self._driver.optimizer._prepare_restore(own_state(state_dict, "Paddle"), None)
        if isinstance(self._learning_rate, LRScheduler):
            if _SCHEDULER not in state_dict:
                raise ValueError("lr is a scheduler of Paddle's here, and was not in the saved run")
            self._learning_rate.set_state_dict(state_dict[_SCHEDULER])
        commit()

    load_state_dict = set_state_dict


def _gradient(weight: Weight) -> Gradient:
    """Returns `.grad`, or the float32 `main_grad` that Paddle's mixed precision keeps instead."""
    main = getattr(weight, "main_grad", None)
    return private.grad_of(weight) if main is None else main


wrap = PaddleOptimizer
