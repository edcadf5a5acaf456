"""Our optimizer as a Keras optimizer."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import keras
import numpy as np

from tlx_optim.config import from_config
from tlx_optim.interop.trainer import Driver
from tlx_optim.optimizer import Optimizer

#: Attributes of every Keras optimizer that this one would not act on.
_UNUSED = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm"),
    *("use_ema", "gradient_accumulation_steps"),
)


class _StepSchedules(keras.callbacks.Callback):
    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver, self.training = driver, False

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model.steps_per_execution != 1 and self._driver.schedules():
            raise ValueError(
                "with steps_per_execution above 1 no Python runs between updates, so the "
                "schedule cannot be stepped after each"
            )
        self.training = True

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._driver.check_schedules()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._driver.advance()

    def on_train_end(self, logs: Any = None) -> None:
        self.training = False


@keras.saving.register_keras_serializable("tlx_optim")
class KerasOptimizer(keras.optimizers.Optimizer):
    """Keras still applies constraints and counts calls. Clips, decay and the update are ours."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(learning_rate=lambda: driver.optimizer.current_lr, name="tlx_optim")
        self._driver = driver
        self._callback = _StepSchedules(driver)
        self._iterations.assign(driver.optimizer.iterations)

    @property
    def wrapped(self) -> Optimizer:
        """The tlx_optim optimizer, for a model that Keras has loaded from a file."""
        return self._driver.optimizer

    @property
    def schedule_callback(self) -> Any:
        """For `fit(callbacks=...)`: it steps the schedules, as no Python runs inside a graph."""
        return self._callback

    @property
    def learning_rate(self) -> Any:
        return keras.ops.convert_to_tensor(self.wrapped.current_lr)

    @learning_rate.setter
    def learning_rate(self, lr: Any) -> None:
        self._driver.set_lr(lr if callable(lr) else float(lr))

    def _backend_apply_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        if used := [name for name in _UNUSED if getattr(self, name)]:
            raise ValueError(
                f"{used[0]} has no effect here: set up the tlx_optim optimizer instead"
            )
        self._require_callback()
        self.wrapped.apply_gradients(zip(grads, variables))

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        # The end of each fit(). One that reuses a traced step has not been checked yet.
        self._require_callback()

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise ValueError(
            'build the optimizer with groups: tlx_optim.groups(model, {"*.bias": ...})'
        )

    def _require_callback(self) -> None:
        if self._driver.schedules() and not self._callback.training:
            raise RuntimeError(
                "nothing steps this optimizer's schedule: pass "
                "callbacks=[optimizer.schedule_callback] to fit(), or step it yourself after "
                "to_native(opt, step_schedules=False)"
            )

    def get_config(self) -> dict[str, Any]:
        config = self.wrapped.get_config()
        # The groups come back with the state, which knows weights by their place in the model.
        if config.pop("groups", None) and not self.built:
            raise ValueError("before saving groups, call build(model.trainable_variables) on this")
        return {"optimizer": config, "step_schedules": self._driver.step_schedules}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> KerasOptimizer:
        optimizer = from_config(config["optimizer"], backend=keras.backend.backend())
        return cls(Driver(optimizer, config["step_schedules"]))

    def save_own_variables(self, store: Any) -> None:
        state = self.wrapped.state_dict()
        places = {id(variable): place for place, variable in enumerate(self._trainable_variables)}
        for entry, weight in zip_longest(state["weights"], self._driver.weights()):
            entry["place"] = places.get(id(weight))
        for index, entry in enumerate(state["weights"]):
            for name, slot in entry["slots"].items():
                store[f"{index}.{name}"] = slot
            entry["slots"] = list(entry["slots"])
        store["state"] = np.frombuffer(json.dumps(state).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        if "state" not in store.keys():  # noqa: SIM118 (the store is no mapping)
            raise ValueError("the file holds the state of another optimizer than to_native's")
        state = json.loads(np.asarray(store["state"]).tobytes())
        for index, entry in enumerate(state["weights"]):
            entry["slots"] = {name: np.asarray(store[f"{index}.{name}"]) for name in entry["slots"]}
        weights = None
        if not self._driver.weights():
            # With no params, it only ever meets the variables that Keras trains.
            state["weights"] = [e for e in state["weights"] if e["count"] or e["place"] is not None]
            places = [entry["place"] for entry in state["weights"]]
            if self.built and None not in places:
                weights = [self._trainable_variables[place] for place in places]
        self.wrapped._prepare_load(state, weights)()
        self._iterations.assign(self.wrapped.iterations)


wrap = KerasOptimizer
