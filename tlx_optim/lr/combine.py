"""Schedules built from other schedules."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tlx_optim.arguments import choice, integer
from tlx_optim.lr.base import LRScheduler, as_part, value_at
from tlx_optim.lr.checks import listed, rising_steps
from tlx_optim.scalars import Scalar, piecewise, total

_REDUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    # torch.compile cannot read math.prod of objects.
    "prod": lambda values: functools.reduce(operator.mul, values),
    "sum": total,
    "avg": lambda values: total(values) / len(values),
}


class Composed(LRScheduler):
    """The product ("prod"), "sum" or mean ("avg") of numbers and schedules at the same step."""

    def __init__(
        self,
        schedules: Sequence[float | LRScheduler],
        reduction: str = "prod",
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.schedules = _as_parts(schedules)
        self.reduction = choice("reduction", reduction, _REDUCTIONS)
        super().__init__(self._formula(0), last_epoch, verbose)

    def _formula(self, step: Scalar) -> Any:
        return _REDUCTIONS[self.reduction]([value_at(part, step) for part in self.schedules])

    def _parts(self) -> list[float | LRScheduler]:
        return self.schedules


class Sequential(LRScheduler):
    """One schedule after another: the next takes over at each boundary, from its own step 0."""

    def __init__(
        self,
        schedules: Sequence[float | LRScheduler],
        boundaries: Sequence[int],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.schedules = _as_parts(schedules)
        self.boundaries = rising_steps("boundaries", boundaries)
        if len(self.schedules) != len(self.boundaries) + 1:
            raise ValueError(
                "there must be one more of schedules than of boundaries, "
                f"got {len(self.schedules)} and {len(self.boundaries)}"
            )
        super().__init__(value_at(self.schedules[0], 0), last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        def part(k: int) -> Scalar:
            return value_at(self.schedules[k], step - self.boundaries[k - 1] if k else step)

        return piecewise(step, self.boundaries, part)

    def _parts(self) -> list[float | LRScheduler]:
        return self.schedules


class Repeat(LRScheduler):
    """The first `period` values of a schedule, over and over."""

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

    def _formula(self, step: Scalar) -> Scalar:
        return value_at(self.schedule, step % self.period)

    def _parts(self) -> list[float | LRScheduler]:
        return [self.schedule]


def _as_parts(schedules: Any) -> list[float | LRScheduler]:
    parts = listed("schedules", schedules)
    if not parts:
        raise ValueError("schedules must not be empty")
    return [as_part(f"schedules[{i}]", part) for i, part in enumerate(parts)]
