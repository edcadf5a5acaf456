"""Cosine and one-cycle schedules."""

from __future__ import annotations

import math

from tlx_optim.arguments import choice, flag, integer, real
from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.checks import floor_lr


def cosine(start: float, end: float, step: float, length: float) -> float:
    """Half a cosine wave, from `start` at step 0 to `end` at step `length`, and then back."""
    # The remainder keeps the angle exact at very late steps.
    angle = math.pi * (step % (2 * length)) / length
    return end + (start - end) * (1 + math.cos(angle)) / 2


class CosineAnnealingDecay(LRScheduler):
    """A cosine from `learning_rate` to `eta_min` at step `T_max`. After that it rises again."""

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max = integer("T_max", T_max, at_least=1)
        self.eta_min = floor_lr("eta_min", eta_min, learning_rate)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return cosine(self.base_lr, self.eta_min, self.last_epoch, self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """A cosine that starts again after `T_0` steps, each round `T_mult` times as long (SGDR)."""

    def __init__(
        self,
        learning_rate: float,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_0 = integer("T_0", T_0, at_least=1)
        self.T_mult = integer("T_mult", T_mult, at_least=1)
        self.eta_min = floor_lr("eta_min", eta_min, learning_rate)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        step, length = self.last_epoch, self.T_0
        if self.T_mult == 1:
            step %= length
        # At most 30 turns for 10⁹ steps. A float logarithm would put some restarts a step late.
        while step >= length:
            step -= length
            length *= self.T_mult
        return cosine(self.base_lr, self.eta_min, step, length)


class OneCycle(LRScheduler):
    """Rises from max_lr / div_factor to `max_lr`, falls to the start / final_div_factor, and holds.

    `three_phase` first falls back to the start, as fast as it rose. Momentum is not cycled.
    """

    def __init__(
        self,
        max_lr: float,
        total_steps: int,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.max_lr = real("max_lr", max_lr, at_least=0)
        self.total_steps = integer("total_steps", total_steps, at_least=1)
        self.three_phase = flag("three_phase", three_phase)
        self.pct_start = real("pct_start", pct_start, at_least=0, at_most=0.5 if three_phase else 1)
        self.anneal_strategy = choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.div_factor = real("div_factor", div_factor, at_least=1)
        self.final_div_factor = real("final_div_factor", final_div_factor, above=0)
        super().__init__(self.max_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        first_lr = self.max_lr / self.div_factor
        peak, last = self.pct_start * self.total_steps - 1, self.total_steps - 1
        corners = [(peak, self.max_lr), (last, first_lr / self.final_div_factor)]
        if self.three_phase:
            corners.insert(1, (2 * peak, first_lr))
        step = min(self.last_epoch, last)
        start, start_lr = 0.0, first_lr
        for end, end_lr in corners:
            if step <= end:
                break
            start, start_lr = end, end_lr
        if step == end:
            return end_lr
        if self.anneal_strategy == "cos":
            return cosine(start_lr, end_lr, step - start, end - start)
        return start_lr + (end_lr - start_lr) * (step - start) / (end - start)
