"""What the Keras optimizer needs of the framework that runs it."""

import importlib
from collections.abc import Callable
from types import ModuleType

import keras

from tlx_optim.adapters.keras.schedules import KerasSchedules
from tlx_optim.adapters.trainer import Driver
from tlx_optim.state.store import Adapter


class Engine:
    """Each framework that runs Keras has a subclass, as in `on_jax.py`."""

    schedules_type = KerasSchedules

    def __init__(self, adapter: keras.optimizers.Optimizer, driver: Driver) -> None:
        self.adapter, self.driver = adapter, driver
        self.schedules = self.schedules_type(driver)

    def run(self, action: Callable[..., None], *args: object) -> None:
        action(*args)

    def is_at_rest(self) -> bool:
        """Whether the state is in its variables. During a `fit` on JAX it is not."""
        return True

    def variables(self) -> list[keras.Variable]:
        """Returns the variables that Keras must pass in and out of each update."""
        return []

    def trackables(self) -> dict[str, object]:
        """What `tf.train.Checkpoint` saves, besides the variables."""
        return {}

    def before_trace(self) -> None:
        """Called as an update begins to be added to a graph."""


def engine_for(adapter: keras.optimizers.Optimizer, driver: Driver) -> Engine:
    name, backend = keras.backend.backend(), driver.store.backend
    if backend is not None and backend.name != name:
        raise ValueError(f"this optimizer works on {backend.name}, but Keras runs on {name}")
    return _engine_module().create(adapter, driver)


def adapter_base() -> type:
    """Returns a further base class of `KerasOptimizer`, which on torch is torch's optimizer."""
    return getattr(_engine_module(), "AdapterBase", Adapter)


def _engine_module() -> ModuleType:
    return importlib.import_module(f"tlx_optim.adapters.keras.on_{keras.backend.backend()}")
