"""Schedules built from other schedules."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tlx_optim.common.arguments import choice, integer
from tlx_optim.common.scalars import Scalar, piecewise, total
from tlx_optim.lr.base import LRScheduler, as_part, value_at
from tlx_optim.lr.checks import listed, require_one_more, rising_steps
from tlx_optim.lr.declaring import Resumable, argument, declared

_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    # torch.compile cannot read math.prod of objects.
    "prod": lambda values: functools.reduce(operator.mul, values),
    "sum": total,
    "avg": lambda values: total(values) / len(values),
}


def _as_parts(name: str, schedules: Any) -> list[float | LRScheduler]:
    if parts := listed(name, schedules, as_part):
        return parts
    raise ValueError(f"{name} must not be empty")


@declared
class Composed(Resumable):
    """The product, sum or mean of several schedules at the same step.

    `LRScheduler` describes the other arguments.

    Args:
        schedules: Numbers and schedules. They are read with `at()`, and never stepped.
        reduction: "prod", "sum" or "avg".
    """

    schedules: Sequence[float | LRScheduler] = argument(_as_parts)
    reduction: str = argument(choice, options=_REDUCTIONS, default="prod")

    def _check_arguments(self) -> None:
        self.base_lr = self._formula(0)

    def _formula(self, step: Scalar) -> Any:
        return _REDUCTIONS[self.reduction]([value_at(part, step) for part in self.schedules])


@declared
class Sequential(Resumable):
    """One schedule after another, each from its own step 0.

    `LRScheduler` describes the other arguments.

    Args:
        schedules: Numbers and schedules: one more than there are boundaries. They are read with
            `at()`, and never stepped.
        boundaries: The steps at which the next takes over, in rising order.
    """

    schedules: Sequence[float | LRScheduler] = argument(_as_parts)
    boundaries: Sequence[int] = argument(rising_steps)

    def _check_arguments(self) -> None:
        require_one_more("schedules", self.schedules, self.boundaries)
        self.base_lr = value_at(self.schedules[0], 0)

    def _formula(self, step: Scalar) -> Scalar:
        def part(k: int) -> Scalar:
            return value_at(self.schedules[k], step - self.boundaries[k - 1] if k else step)

        return piecewise(step, self.boundaries, part)


@declared
class Repeat(Resumable):
    """The first values of a schedule, over and over.

    `LRScheduler` describes the other arguments.

    Args:
        schedule: A schedule or a number. It is read with `at()`, and never stepped.
        period: How many of its values are repeated.
    """

    schedule: float | LRScheduler = argument(as_part)
    period: int = argument(integer, at_least=1)

    def _check_arguments(self) -> None:
        self.base_lr = value_at(self.schedule, 0)

    def _formula(self, step: Scalar) -> Scalar:
        return value_at(self.schedule, step % self.period)
