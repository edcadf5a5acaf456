"""Keras's schedules, and ours under Keras."""

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tlx_optim.adapters.schedules import Schedules
from tlx_optim.common.scalars import Traced
from tlx_optim.state.rates import PerUpdate
from tlx_optim.state.settings import LearningRate


class KerasSchedule(PerUpdate):
    def __init__(self, schedule: LearningRateSchedule) -> None:
        super().__init__(schedule, keras.ops.convert_to_tensor)

    def in_graph(self, iterations: Traced) -> Traced:
        rate = self.schedule(iterations.backend.cast(iterations.tensor, "int64"))
        return iterations.wrap(iterations.operand(keras.ops.convert_to_tensor(rate)))


class KerasSchedules(Schedules):
    to_retrace = "Call model.compile() again"
    without_formula = (
        "With steps_per_execution=1, pass callbacks=[optimizer.schedule_callback] to fit()."
    )

    def adopt(self, source: LearningRate) -> LearningRate:
        if isinstance(source, LearningRateSchedule):
            source = KerasSchedule(source)
            source.follows = self._driver.store.cells.iterations
        return source
