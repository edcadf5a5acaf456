"""Schedules under Keras, where no Python may run between the updates of a graph."""

from collections.abc import Mapping

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tlx_optim.adapters.trainer import Driver
from tlx_optim.common.aliases import Tensor
from tlx_optim.common.scalars import Traced
from tlx_optim.interface.backend import Backend
from tlx_optim.state.cells import Cell
from tlx_optim.state.rates import GraphRate, PerUpdate, read_rates
from tlx_optim.state.settings import LearningRate
from tlx_optim.state.store import Edit


class KerasSchedule(PerUpdate):
    def __init__(self, schedule: LearningRateSchedule) -> None:
        super().__init__(schedule, keras.ops.convert_to_tensor)

    def in_graph(self, iterations: Traced) -> Traced:
        rate = self.schedule(iterations.backend.cast(iterations.tensor, "int64"))
        return iterations.wrap(iterations.operand(keras.ops.convert_to_tensor(rate)))


class Schedules:
    """Steps the driver's schedules once for each update that a graph makes.

    The graph computes the schedule's formula, and the schedule itself catches up later.
    """

    #: What to do about a schedule that has no formula, besides passing the callback.
    other_way = ""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        #: Whether a callback lets the schedules catch up after every update.
        self.has_callback = False
        #: The updates that graphs have made, and those of them that the schedules have not had.
        self.cells = self._updates, self._lag = Cell(0.0), Cell(0.0)
        #: The schedules whose formulas the last graph holds, with their arguments at the time.
        self._computed: dict[LearningRate, str] = {}

    def adopt(self, source: LearningRate) -> LearningRate:
        if isinstance(source, LearningRateSchedule):
            source = KerasSchedule(source)
            source.follows = self._driver.store.cells.iterations
        return source

    def adopt_all(self, edit: Edit) -> None:
        """Wraps each schedule of Keras's among the rates, so that it gets the count of updates."""
        settings = self._driver.store.settings
        sources = [settings.lr, *settings.lr_sources()]
        if any(self.adopt(source) is not source for source in sources):
            edit.set_settings(settings.with_each_lr(self.adopt))

    def updates(self) -> int:
        return int(self._updates.get())

    def catch_up(self) -> None:
        """Step the schedules for the updates that have not done so."""
        lag = int(self._lag.get())
        if not lag:
            return
        self._lag.set(0.0)
        self._driver.check_schedules(int(self._driver.store.counters().iterations) - lag)
        self._driver.advance(lag)
        missed = [x for x in self._driver.schedules() if self._computed.get(x) != repr(x)]
        if missed and lag > 1:
            raise RuntimeError(
                f"the last {lag} updates did not follow lr={missed[0]!r}: Keras's step was traced "
                "before that. Call model.compile() again after setting or changing a schedule."
            )

    def before_update(self, iterations: int | None = None) -> None:
        self.catch_up()
        self._driver.check_schedules(iterations)

    def make_variables(self, backend: Backend, like: Tensor) -> None:
        for cell in self.cells:
            cell.move_to(backend, like)

    def rates(self, rates: Mapping[int, GraphRate], iterations: Traced) -> dict[int, Traced]:
        """Returns each group's rate as a tensor of the graph that is being traced."""
        backend, schedules = iterations.backend, self._driver.schedules()
        found, self._computed = read_rates(rates, iterations), {}
        lag = iterations.wrap(backend.read(self._lag.variable))
        for group, rate in rates.items():
            if rate.source in schedules:
                try:
                    found[group] = rate.ahead(lag)
                    self._computed[rate.source] = repr(rate.source)
                except TypeError as error:
                    if not self.has_callback:
                        raise TypeError(
                            f"XLA cannot compute this {type(rate.source).__name__}, which needs "
                            "Python. With steps_per_execution=1, pass "
                            f"callbacks=[optimizer.schedule_callback] to fit().{self.other_way}"
                        ) from error
        for cell in self.cells:
            backend.assign(cell.variable, backend.read(cell.variable) + 1)
        return found
