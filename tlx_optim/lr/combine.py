"""Schedules built from other schedules."""

import functools
import operator
from collections.abc import Callable, Sequence

from tlx_optim.common.aliases import Number
from tlx_optim.common.arguments import choice, integer
from tlx_optim.common.scalars import Scalar, piecewise, total
from tlx_optim.lr.base import LRScheduler, as_part, value_at
from tlx_optim.lr.checks import listed, require_one_more, rising_steps

_REDUCTIONS: dict[str, Callable[[list[Number]], Number]] = {
    # torch.compile cannot read math.prod of objects.
    "prod": lambda values: functools.reduce(operator.mul, values),
    "sum": total,
    "avg": lambda values: total(values) / len(values),
}


def _as_parts(name: str, schedules: object) -> list[float | LRScheduler]:
    parts = listed(name, schedules, as_part)
    if not parts:
        raise ValueError(f"{name} must not be empty")
    return parts


class Composed(LRScheduler):
    """The product, sum or mean of several schedules at the same step.

    `LRScheduler` describes the other arguments.

    Args:
        schedules: Numbers and schedules. They are read with `at()`, and never stepped.
        reduction: "prod", "sum" or "avg".

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.Composed([lr.Linear(0.0, 1.0, 2), lr.ExponentialDecay(1.0, 0.5)])
        >>> [round(schedule.at(step), 3) for step in range(5)]
        [0.0, 0.25, 0.25, 0.125, 0.062]
    """

    def __init__(
        self,
        schedules: Sequence[float | LRScheduler],
        reduction: str = "prod",
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.schedules = _as_parts("schedules", schedules)
        self.reduction = choice("reduction", reduction, _REDUCTIONS)
        super().__init__(self._formula(0), last_epoch, verbose)

    def _inner_schedules(self) -> Sequence[float | LRScheduler]:
        return self.schedules

    def _formula(self, step: Scalar) -> Number:
        return _REDUCTIONS[self.reduction]([value_at(part, step) for part in self.schedules])


class Sequential(LRScheduler):
    """One schedule after another, each from its own step 0.

    `LRScheduler` describes the other arguments.

    Args:
        schedules: Numbers and schedules: one more than there are boundaries. They are read with
            `at()`, and never stepped.
        boundaries: The steps at which the next takes over, in rising order.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.Sequential([lr.Linear(0.0, 1.0, 2), lr.ExponentialDecay(1.0, 0.5)], [2])
        >>> [round(schedule.at(step), 3) for step in range(5)]
        [0.0, 0.5, 1.0, 0.5, 0.25]
    """

    def __init__(
        self,
        schedules: Sequence[float | LRScheduler],
        boundaries: Sequence[int],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.schedules = _as_parts("schedules", schedules)
        self.boundaries = rising_steps("boundaries", boundaries)
        require_one_more("schedules", self.schedules, self.boundaries)
        super().__init__(value_at(self.schedules[0], 0), last_epoch, verbose)

    def _inner_schedules(self) -> Sequence[float | LRScheduler]:
        return self.schedules

    def _formula(self, step: Scalar) -> Scalar:
        def part(k: int) -> Scalar:
            return value_at(self.schedules[k], step - self.boundaries[k - 1] if k else step)

        return piecewise(step, self.boundaries, part)


class Repeat(LRScheduler):
    """The first values of a schedule, over and over.

    `LRScheduler` describes the other arguments.

    Args:
        schedule: A schedule or a number. It is read with `at()`, and never stepped.
        period: How many of its values are repeated.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.Repeat(lr.Linear(1.0, 0.0, 2), period=3)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [1.0, 0.5, 0.0, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        schedule: float | LRScheduler,
        period: int,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.schedule = as_part("schedule", schedule)
        self.period = integer("period", period, at_least=1)
        super().__init__(value_at(self.schedule, 0), last_epoch, verbose)

    def _inner_schedules(self) -> Sequence[float | LRScheduler]:
        return [self.schedule]

    def _formula(self, step: Scalar) -> Scalar:
        return value_at(self.schedule, step % self.period)
