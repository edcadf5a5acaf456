"""Schedules under a trainer whose updates are a graph, with no Python between them."""

from collections.abc import Mapping

from tlx_optim.adapters.trainer import Driver
from tlx_optim.common.aliases import Tensor
from tlx_optim.common.scalars import Traced
from tlx_optim.interface.backend import Backend
from tlx_optim.state.cells import Cell
from tlx_optim.state.rates import GraphRate, read_rates
from tlx_optim.state.settings import LearningRate
from tlx_optim.state.store import Edit


class Schedules:
    """Steps the driver's schedules once for each update that a graph makes.

    The graph computes the schedule's formula, and the schedule itself catches up later.
    """

    #: How the user has the step traced again, and what to do about a schedule with no formula.
    to_retrace: str
    without_formula: str

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        #: Whether a callback lets the schedules catch up after every update.
        self.has_callback = False
        #: The updates that graphs have made, and those of them that the schedules have not had.
        self.cells = self._updates, self._lag = Cell(0.0), Cell(0.0)
        #: The schedules whose formulas the last graph holds, with their arguments at the time.
        self._computed: dict[LearningRate, str] = {}

    def adopt(self, source: LearningRate) -> LearningRate:
        """Returns a schedule of the framework as a `PerUpdate`, and any other rate as it is."""
        raise NotImplementedError

    def adopt_all(self, edit: Edit) -> None:
        """Wraps each of the framework's schedules, so that it gets the count of updates."""
        settings = self._driver.store.settings
        sources = [settings.lr, *settings.lr_sources()]
        if any(self.adopt(source) is not source for source in sources):
            edit.set_settings(settings.with_each_lr(self.adopt))

    def updates(self) -> int:
        return int(self._updates.get())

    def stepped_to(self) -> int:
        """Returns the count of updates at which the schedules stand."""
        return int(self._driver.store.counters().iterations) - int(self._lag.get())

    def catch_up(self) -> None:
        """Step the schedules for the updates that have not done so."""
        lag = int(self._lag.get())
        if not lag:
            return
        iterations = self.stepped_to()
        self._lag.set(0.0)
        self._driver.check_schedules(iterations)
        self._driver.advance(lag)
        missed = [x for x in self._driver.schedules() if self._computed.get(x) != repr(x)]
        if missed and lag > 1:
            raise RuntimeError(
                f"the last {lag} updates did not follow lr={missed[0]!r}: the step was traced "
                f"before that. {self.to_retrace} after setting or changing a schedule."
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
                            f"a compiled step cannot compute this {type(rate.source).__name__}, "
                            f"which needs Python. {self.without_formula}"
                        ) from error
        for cell in self.cells:
            backend.assign(cell.variable, backend.read(cell.variable) + 1)
        return found
