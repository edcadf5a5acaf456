"""Learning rates in a graph, which runs no Python to ask for them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Tensor
from tlx_optim.common.scalars import Traced, where
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import get_backend
from tlx_optim.lr.base import LRScheduler
from tlx_optim.state.cells import Cell
from tlx_optim.state.settings import Group, LearningRate, lr_value


class PerUpdate:
    """A framework's schedule: a function of the number of updates, which needs no `step()`."""

    #: The same function for a graph, where the framework's schedule can be traced.
    in_graph: Callable[[Traced], Traced] | None = None

    def __init__(self, schedule: Callable[[Any], Any], as_tensor: Callable[[int], Tensor]) -> None:
        self.schedule, self._as_tensor = schedule, as_tensor
        #: The optimizer's count of updates.
        self.follows: Cell | None = None

    def __repr__(self) -> str:
        return type(self.schedule).__name__

    def __call__(self) -> float:
        assert self.follows is not None
        return float(self.schedule(self._as_tensor(int(self.follows.get()))))


class FunctionOfCount(PerUpdate):
    """A schedule of optax or MLX: a function of a tensor of `dtype`, which can be traced."""

    def __init__(self, schedule: Any, backend: str, dtype: str) -> None:
        super().__init__(schedule, partial(_count_as_tensor, backend, dtype))
        self._dtype = dtype

    def in_graph(self, iterations: Traced) -> Traced:
        count = iterations.backend.cast(iterations.tensor, self._dtype)
        return iterations.wrap(iterations.operand(self.schedule(count)))


def _count_as_tensor(backend: str, dtype: str, count: int) -> Tensor:
    return get_backend(backend).from_numpy(np.array(count, dtype))


def takes_count(source: LearningRate) -> bool:
    """Whether a rate is a function of one argument. Ours and users' own take none."""
    if not callable(source) or isinstance(source, PerUpdate | LRScheduler):
        return False
    try:
        inspect.signature(source).bind(0)
    except TypeError:
        return False
    return True


class GraphRate:
    """One group's rate: a variable that Python keeps current, or a formula in the graph."""

    def __init__(self, backend: Backend, like: Tensor) -> None:
        self._backend, self._like = backend, like
        self._value = Cell(0.0)
        self._value.move_to(backend, like)
        #: The schedules that graphs compute for themselves.
        self.traced: list[LearningRate] = []
        #: For those graphs: the place of the source among `traced`, its position, and the scale.
        self._facts = Cell(np.zeros(3))
        self.cells = self._value, self._facts

    def follow(self, group: Group, shared: LearningRate) -> None:
        self.source = group.overrides.get("lr", shared)
        self._scale = group.overrides.get("lr_scale", 1.0)
        if isinstance(self.source, LRScheduler):
            self.source._watch(self.refresh)
        self.refresh()

    def expect_formula(self) -> None:
        self._facts.move_to(self._backend, self._like)

    def now(self) -> float:
        return lr_value(self.source) * self._scale

    def read(self, iterations: Traced) -> Traced:
        formula = self.source.in_graph if isinstance(self.source, PerUpdate) else None
        if formula is not None:
            return self._computed(iterations, lambda position: formula(iterations))
        return self._current(iterations)

    def ahead(self, steps: Traced) -> Traced:
        """The rate once the source, a schedule of ours, has been stepped `steps` more times."""
        schedule: Any = self.source
        later = self._computed(steps, lambda position: schedule.at(position + steps))
        return where(steps > 0, later, self._current(steps))

    def _current(self, like: Traced) -> Traced:
        return like.wrap(like.backend.read(self._value.variable))

    def _computed(self, like: Traced, formula: Callable[[Traced], Traced]) -> Traced:
        """Returns the formula's value, or the variable's once the source has been replaced."""
        self._backend.eagerly(self.expect_formula)
        facts = like.backend.read(self._facts.variable)
        place, position, scale = (like.wrap(facts[index]) for index in range(3))
        value = formula(position) * scale
        if self.source not in self.traced:
            self.traced.append(self.source)
        return where(abs(place - self.traced.index(self.source)) < 1, value, self._current(like))

    def refresh(self) -> None:
        if _tells_of_changes(self.source):
            self._value.set(self.now())
        # A schedule that has not been traced yet gets the next free index.
        place = [*self.traced, self.source].index(self.source)
        self._facts.set(np.array([place, getattr(self.source, "last_epoch", 0), self._scale]))


#: Gives each group's rate inside a graph, from its `GraphRate` and the count of updates.
RateReader = Callable[[Mapping[int, GraphRate], Traced], Mapping[int, Traced]]


def read_rates(rates: Mapping[int, GraphRate], iterations: Traced) -> dict[int, Traced]:
    return {group: rate.read(iterations) for group, rate in rates.items()}


def check_graph_rate(source: LearningRate, traced: GraphRate | None = None) -> None:
    """`traced` is given where the graph exists already, and can take in no new formula."""
    has_formula = isinstance(source, PerUpdate) and source.in_graph is not None
    if has_formula and traced and source not in traced.traced:
        raise TypeError(
            f"a compiled step holds this optimizer, and cannot take in lr={source!r} now. Build "
            "a new optimizer with that schedule."
        )
    if not (has_formula or _tells_of_changes(source)):
        raise TypeError(
            f"a compiled step would call lr={source!r} once and keep that value for ever. Use "
            "a schedule from tlx_optim.lr, or set opt.lr between the calls."
        )


def _tells_of_changes(source: LearningRate) -> bool:
    """Whether we learn of each new value. A function that computes it when called cannot say."""
    return not callable(source) or type(source).__call__ is LRScheduler.__call__
