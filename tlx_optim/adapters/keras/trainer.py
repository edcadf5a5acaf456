"""Our optimizer as a Keras optimizer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import keras
import numpy as np

from tlx_optim.adapters.keras.engine import Engine, adapter_base, engine_for
from tlx_optim.adapters.keras.schedules import KerasSchedule
from tlx_optim.adapters.schedules import Schedules
from tlx_optim.adapters.trainer import Driver, NativeAdapter
from tlx_optim.common import versions
from tlx_optim.common.aliases import Grads, Number, Params, Tensor
from tlx_optim.common.warn import warn
from tlx_optim.config.building import from_config
from tlx_optim.interface.registry import get_backend
from tlx_optim.state.settings import Group, LearningRate
from tlx_optim.state.store import Edit
from tlx_optim.step.taking import StepRequest, take_step

#: Attributes of every Keras optimizer that this one would not act on.
_UNUSED = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm"),
    *("use_ema", "gradient_accumulation_steps"),
)

_AVERAGED = "averaged"
#: Before 3.10, Keras counts an update in `_backend_apply_gradients`, which we replace.
_APPLY_COUNTS = versions.is_at_least("keras", "3.10")


class _CatchUp(keras.callbacks.Callback):
    """Steps the schedules in Python after each batch."""

    def __init__(self, schedules: Schedules) -> None:
        super().__init__()
        self._schedules = schedules

    def on_train_begin(self, logs: object = None) -> None:
        self._schedules.has_callback = self.model.steps_per_execution == 1

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._with_state().before_update()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self._with_state().catch_up()

    def on_train_end(self, logs: object = None) -> None:
        self._schedules.has_callback = False

    def _with_state(self) -> Schedules:
        _ = self.model  # On JAX, this puts the state back into its variables.
        return self._schedules


class _Rate(keras.Variable):
    """A view of the optimizer's rate, to read and to assign."""

    def __init__(self, adapter: KerasOptimizer) -> None:
        self._adapter = adapter
        super().__init__(adapter.wrapped.current_lr, dtype="float32", trainable=False)

    @property
    def value(self) -> Tensor:
        return keras.ops.convert_to_tensor(self._adapter.wrapped.current_lr, "float32")

    def assign(self, value: Number) -> Tensor:
        self._adapter.learning_rate = value
        return self.value


@keras.saving.register_keras_serializable("tlx_optim")
class KerasOptimizer(keras.optimizers.Optimizer, NativeAdapter, adapter_base()):  # type: ignore[misc]
    """What `to_native` gives for Keras; it is not built directly.

    Keras still applies constraints and counts calls. Clips, decay and the update are ours.

    Example:
        >>> import keras, tlx_optim
        >>> model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        >>> model.compile(tlx_optim.to_native(tlx_optim.Adam(0.01, params=model)), "mse")
        >>> type(model.optimizer).__name__, model.optimizer.wrapped.lr
        ('KerasOptimizer', 0.01)
    """

    _engine: Engine
    _iterations_before: int | None

    def __init__(self, driver: Driver) -> None:
        super().__init__(learning_rate=lambda: driver.optimizer.current_lr, name="tlx_optim")
        self._driver = driver
        # Through `__dict__`, or Keras would track the engine's variables as its own.
        self.__dict__["_engine"] = engine = engine_for(self, driver)
        self._schedules = engine.schedules
        self._callback = _CatchUp(self._schedules)
        with driver.store.edit(sync=False) as edit:
            self._schedules.adopt_all(edit)
            self._show(edit, loaded=True)
        driver.store.attach(self)

    def __setattr__(self, name: str, value: object) -> None:
        if "_driver" in vars(self) and name not in _UNUSED:
            self._driver.refuse_hyperparameter(name)
        super().__setattr__(name, value)

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *self._engine.variables()]

    @property
    def schedule_callback(self) -> keras.callbacks.Callback:
        """For `fit(callbacks=...)`: it lets XLA follow a schedule that is computed in Python."""
        return self._callback

    @property
    def learning_rate(self) -> keras.Variable:
        return _Rate(self)

    @learning_rate.setter
    def learning_rate(self, lr: LearningRate) -> None:
        with self._store.edit() as edit:
            self._store.require_eager("setting the learning rate")
            self._driver.set_lr(edit, self._schedules.adopt(lr) if callable(lr) else float(lr))

    def apply(self, grads: Grads, trainable_variables: Params | None = None) -> None:
        self._engine.run(self._apply, grads, trainable_variables)

    def _apply(self, grads: Grads, trainable_variables: Params | None) -> None:
        backend = get_backend(keras.backend.backend())
        if backend.trace() is None and backend.replica() is None:
            with self._store.edit():
                try:
                    super().apply(grads, trainable_variables)
                finally:
                    self._note_iterations()
        else:
            super().apply(grads, trainable_variables)

    def _backend_apply_gradients(self, grads: Grads, variables: Params) -> None:
        used = [name for name in _UNUSED if getattr(self, name)]
        if used:
            raise ValueError(
                f"{used[0]} has no effect here: set up the tlx_optim optimizer instead"
            )
        backend, driver = get_backend(keras.backend.backend()), self._driver
        request = StepRequest(list(grads), list(variables), constrain=False)  # Keras does that.
        if backend.trace() is not None:
            self._engine.before_trace()
            take_step(self._store, request._replace(graph_rates=self._schedules.rates))
        elif backend.replica() is None:
            driver.check_schedules()
            take_step(self._store, request._replace(then=driver.advance))
        else:
            backend.once_for_replicas(driver.check_schedules)
            take_step(self._store, request)
            backend.once_for_replicas(driver.advance)
            self._iterations_before = None
        if not _APPLY_COUNTS:
            self._iterations.assign_add(1)

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        if keras.backend.backend() != "jax":
            raise ValueError("stateless_apply needs JAX: here an update is in place. Call apply")
        return super().stateless_apply(*args, **kwargs)

    def finalize_variable_values(self, var_list: Params) -> None:
        """`fit` calls this at its end, also when an error is on its way out."""
        if self._engine.is_at_rest():
            self._store.take_edits()

    def exclude_from_weight_decay(self, var_list: object = None, var_names: object = None) -> None:
        raise ValueError(
            "exclude_from_weight_decay has no effect here. Build the optimizer with "
            'params=tlx_optim.groups(model, {"*.bias": {"weight_decay": 0}}).'
        )

    def set_weights(self, weights: object) -> None:
        raise ValueError(
            "set_weights would leave out some of the state, such as the slots or the schedule: "
            "use optimizer.wrapped.load_state_dict"
        )

    def _take_edits(self, edit: Edit) -> None:
        self._schedules.adopt_all(edit)
        self._schedules.catch_up()
        before = self._iterations_before
        if self._note_iterations() != before and before is not None:
            wanted = self._calls()
            self._set_iterations(before + self._schedules.updates())
            raise ValueError(
                f"optimizer.iterations was set to {wanted} from outside, which would move neither "
                "the schedule nor the slots, so it has been set back. To go on with a run, load "
                "its whole state, as load_model, load_weights and tlx_optim.load do."
            )

    def _show(self, edit: Edit, loaded: bool = False) -> None:
        if loaded:
            self._set_iterations(self.wrapped.iterations)

    def _calls(self) -> int:
        return int(self._iterations.numpy())

    def _set_iterations(self, calls: int) -> None:
        self._iterations.assign(calls)
        self._note_iterations()

    def _note_iterations(self) -> int:
        """Notes and returns Keras's count of calls, less those that graphs have made."""
        self._iterations_before = self._calls() - self._schedules.updates()
        return self._iterations_before

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        children = super()._trackable_children(save_type, **kwargs)
        # A SavedModel would trace the saving, which is Python.
        return children | (self._engine.trackables() if save_type == "checkpoint" else {})

    def get_config(self) -> dict[str, Any]:
        self._store.take_edits()
        settings, more = self._store.settings, {}
        if isinstance(settings.lr, KerasSchedule):
            more["schedule"] = keras.optimizers.schedules.serialize(settings.lr.schedule)
        config = self.wrapped._config(settings._replace(lr=0.0) if more else settings)
        # Groups and views come back with the state, which knows weights by their places.
        records = self._store.records.values()
        has_views = any(x.view and x.needs_view(Group({}, settings.rule)) for x in records) and (
            self._store.recipe.tells_members_apart(settings.rule)
        )
        if (config.pop("groups", None) or has_views) and not self.built:
            raise ValueError(
                "before saving groups, or a rule that knows the model's layers, call "
                "build(model.trainable_variables) on this"
            )
        return {"optimizer": config, "step_schedules": self._driver.step_schedules, **more}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], custom_objects: object = None
    ) -> KerasOptimizer:
        optimizer = from_config(config["optimizer"], backend=keras.backend.backend())
        if "schedule" in config:
            optimizer.lr = keras.optimizers.schedules.deserialize(
                config["schedule"], custom_objects
            )
        return cls(Driver(optimizer, config["step_schedules"]))

    def save_own_variables(self, store: Any) -> None:
        # Keras has begun to write the file, which an error here would leave broken.
        if self._store.is_paused:
            store[_AVERAGED] = np.ones(1, np.uint8)
            return
        state = self.wrapped.state_dict()
        state["calls"] = self._calls()
        places = {id(variable): place for place, variable in enumerate(self._trainable_variables)}
        for entry, weight in zip_longest(state["weights"], self._store.params):
            entry["place"] = places.get(id(weight))
        for index, entry in enumerate(state["weights"]):
            for name, slot in entry["slots"].items():
                store[f"{index}.{name}"] = slot
            entry["slots"] = list(entry["slots"])
        store["state"] = np.frombuffer(json.dumps(state).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        self._note_iterations()  # A LossScaleOptimizer around this one has loaded them already.
        if _AVERAGED in store.keys():  # noqa: SIM118
            self._set_iterations(self.wrapped.iterations)
            warn(
                "this file was saved inside averaged(): it has the averaged weights, and no state "
                "of the optimizer. To go on training, load one that was saved outside."
            )
            return
        if "state" not in store.keys():  # noqa: SIM118 (the store is no mapping)
            raise ValueError("the file holds the state of another optimizer than to_native's")
        state = json.loads(np.asarray(store["state"]).tobytes())
        for index, entry in enumerate(state["weights"]):
            entry["slots"] = {name: np.asarray(store[f"{index}.{name}"]) for name in entry["slots"]}
        weights = None
        if not self._store.closed:
            # With no params, it only ever meets the variables that Keras trains.
            state["weights"] = [e for e in state["weights"] if e["count"] or e["place"] is not None]
            places = [entry["place"] for entry in state["weights"]]
            if self.built and None not in places:
                weights = [self._trainable_variables[place] for place in places]
        self.wrapped._prepare_restore(state, weights)()
        self._set_iterations(state.get("calls", self.wrapped.iterations))


wrap = KerasOptimizer
