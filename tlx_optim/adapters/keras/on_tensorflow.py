"""The Keras optimizer on TensorFlow, whose graphs can call Python unless XLA compiles them."""

import io
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from tlx_optim.adapters.keras.engine import Engine
from tlx_optim.adapters.keras.schedules import KerasSchedules
from tlx_optim.adapters.trainer import OWN_STATE, Driver
from tlx_optim.backends.tensorflow import private
from tlx_optim.common.scalars import Traced
from tlx_optim.state.rates import GraphRate, PerUpdate, read_rates


class GraphSchedules(KerasSchedules):
    """An ordinary graph calls out to Python on each update, which serves any schedule."""

    without_formula = f"{KerasSchedules.without_formula} Or compile with jit_compile=False."

    def rates(self, rates: Mapping[int, GraphRate], iterations: Traced) -> dict[int, Traced]:
        with tf.init_scope():
            self.make_variables(iterations.backend, iterations.like)
        needs_python = self._driver.schedules() or self._driver.store.owned_adapters
        if needs_python and not private.is_in_xla():
            return read_rates(rates, iterations) | self._from_python(rates, iterations)
        found = super().rates(rates, iterations)
        with tf.init_scope():
            self._driver.advance(0)  # From here on, any other step of a schedule is noticed.
        return found

    def _from_python(self, rates: Mapping[int, GraphRate], iterations: Traced) -> dict[int, Traced]:
        own = {k: rate for k, rate in rates.items() if not isinstance(rate.source, PerUpdate)}

        def read_and_advance(updates: tf.Tensor, before: tf.Tensor) -> np.ndarray:
            # The graph's count, as the variable may be assigned at any moment of this call.
            self.before_update(int(before))
            with self._driver.store.edit(sync=False) as edit:
                for origin in self._driver.store.owned_adapters:
                    origin._take_edits(edit)
            values = np.array([rate.now() for rate in own.values()], np.float64)
            self._driver.advance(iterations=int(before) + 1)
            return values

        updates = self._updates.variable  # It ties each call to the one before.
        values = tf.py_function(read_and_advance, [updates, iterations.tensor], tf.float64)
        with tf.control_dependencies([values]):
            updates.assign_add(1)
        values = tf.cast(tf.ensure_shape(values, [len(own)]), iterations.tensor.dtype)
        return {group: iterations.wrap(values[place]) for place, group in enumerate(own)}


class CheckpointState(tf.train.experimental.PythonState):
    """Our state in a `tf.train.Checkpoint`, which otherwise finds only Keras's own variables."""

    def __init__(self, adapter: keras.optimizers.Optimizer) -> None:
        self._save, self._load = adapter.save_own_variables, adapter.load_own_variables

    def serialize(self) -> bytes:
        arrays: dict[str, np.ndarray] = {}
        self._save(arrays)
        file = io.BytesIO()
        np.savez(file, **arrays)  # type: ignore[arg-type]
        return file.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        self._load(np.load(io.BytesIO(string_value)))


class TensorFlowEngine(Engine):
    schedules_type = GraphSchedules

    def __init__(self, adapter: keras.optimizers.Optimizer, driver: Driver) -> None:
        super().__init__(adapter, driver)
        self._state = CheckpointState(adapter)

    def trackables(self) -> dict[str, object]:
        return {OWN_STATE: self._state}

    def before_trace(self) -> None:
        with tf.init_scope():
            self.driver.store.take_edits()


create = TensorFlowEngine
