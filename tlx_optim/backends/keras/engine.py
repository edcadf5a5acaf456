"""What the Keras optimizer needs of the framework that runs it."""

import importlib
from typing import Any

import keras

from tlx_optim.backends.keras.schedules import Schedules
from tlx_optim.interop.trainer import Driver


class Engine:
    """As it is, for a framework in which each update runs in Python."""

    schedules_type = Schedules

    def __init__(self, front: Any, driver: Driver) -> None:
        self.front, self.driver = front, driver
        self.schedules = self.schedules_type(driver)

    def variables(self) -> list[Any]:
        """Those that Keras passes in and out of each update."""
        return []

    def trackables(self) -> dict[str, Any]:
        """What `tf.train.Checkpoint` saves, besides the variables."""
        return {}

    def before_trace(self) -> None:
        """Called as an update begins to be added to a graph."""


def engine_for(front: Any, driver: Driver) -> Engine:
    name, backend = keras.backend.backend(), driver.optimizer._store.backend
    if backend is not None and backend.name != name:
        raise ValueError(f"this optimizer works on {backend.name}, but Keras runs on {name}")
    if name == "torch":
        return Engine(front, driver)
    return importlib.import_module(f"tlx_optim.backends.{name}.keras_engine").create(front, driver)
