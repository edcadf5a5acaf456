"""Schedules under Keras. Keras may run on torch, so this does not import TensorFlow."""

from collections.abc import Mapping
from typing import Any

import keras

from tlx_optim.interop.trainer import Driver
from tlx_optim.scalars import Traced
from tlx_optim.step.rates import GraphRate, PerUpdate, read_rates
from tlx_optim.step.settings import Group, LearningRate


class KerasSchedule(PerUpdate):
    def __init__(self, schedule: Any) -> None:
        super().__init__(schedule, keras.ops.convert_to_tensor)

    def in_graph(self, iterations: Traced) -> Traced:
        rate = self.schedule(keras.ops.cast(iterations.tensor, "int64"))
        return iterations.wrap(keras.ops.cast(rate, iterations.tensor.dtype))


class Schedules:
    """For a Keras whose every update runs in Python, and steps the schedules there."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        #: Whether a callback lets the schedules catch up after every update.
        self.has_callback = False

    def adopt(self, source: Any) -> LearningRate:
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            source = KerasSchedule(source)
            source.follows = self._driver.optimizer._store
        return source

    def adopt_all(self) -> None:
        """A schedule of Keras's, given as `lr`, takes the count of updates as its argument."""
        recipe = self._driver.optimizer._recipe
        sources = [recipe.settings.lr, *recipe.settings.lr_sources()]
        if any(self.adopt(source) is not source for source in sources):
            groups = [
                Group({k: self.adopt(v) for k, v in overrides.items()}, rule)
                for overrides, rule in recipe.settings.groups
            ]
            recipe.set_settings(recipe.settings._replace(lr=self.adopt(sources[0]), groups=groups))

    def updates(self) -> int:
        """The updates that graphs have made."""
        return 0

    def catch_up(self) -> None:
        """Step the schedules for the updates that have not done so."""

    def before_update(self, iterations: int | None = None) -> None:
        self.catch_up()
        self._driver.check_schedules(iterations)

    def rates(self, rates: Mapping[int, GraphRate], iterations: Traced) -> dict[int, Traced]:
        """Called once while a step is traced."""
        return read_rates(rates, iterations)
