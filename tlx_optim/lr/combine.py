"""Schedules built from other schedules."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from tlx_optim.arguments import choice, integer
from tlx_optim.lr.base import LRScheduler, as_part, value_at
from tlx_optim.lr.checks import listed, rising_steps

_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "prod": math.prod,
    "sum": math.fsum,
    "avg": statistics.fmean,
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
        super().__init__(self._reduce(0), last_epoch, verbose)

    def get_lr(self) -> float:
        return self._reduce(self.last_epoch)

    def _reduce(self, step: int) -> float:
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

    def get_lr(self) -> float:
        index = bisect_right(self.boundaries, self.last_epoch)
        start = self.boundaries[index - 1] if index else 0
        return value_at(self.schedules[index], self.last_epoch - start)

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

    def get_lr(self) -> float:
        return value_at(self.schedule, self.last_epoch % self.period)

    def _parts(self) -> list[float | LRScheduler]:
        return [self.schedule]


def _as_parts(schedules: Any) -> list[float | LRScheduler]:
    parts = listed("schedules", schedules)
    if not parts:
        raise ValueError("schedules must not be empty")
    return [as_part(f"schedules[{i}]", part) for i, part in enumerate(parts)]
