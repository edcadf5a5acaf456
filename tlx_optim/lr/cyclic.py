"""Cosine and one-cycle schedules."""

from __future__ import annotations

import math

from tlx_optim.arguments import choice, flag, integer, real
from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.checks import floor_lr
from tlx_optim.lr.decay import line
from tlx_optim.scalars import Scalar, Traced, cos, minimum, piecewise, where


def cosine(start: float, end: float, step: Scalar, length: float) -> Scalar:
    """Half a cosine wave, from `start` at step 0 to `end` at step `length`, and then back."""
    # The remainder keeps the angle exact at very late steps.
    angle = math.pi * (step % (2 * length)) / length
    return end + (start - end) * (1 + cos(angle)) / 2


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

    def _formula(self, step: Scalar) -> Scalar:
        return cosine(self.base_lr, self.eta_min, step, self.T_max)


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

    def _formula(self, step: Scalar) -> Scalar:
        if self.T_mult == 1:
            return cosine(self.base_lr, self.eta_min, step % self.T_0, self.T_0)
        # At most 30 rounds for 10⁹ steps. A float logarithm would put some restarts a step late.
        starts, latest = [0], 2**53 if isinstance(step, Traced) else step
        while starts[-1] <= latest:
            starts.append(starts[-1] * self.T_mult + self.T_0)
        start = piecewise(step, starts[1:-1], lambda k: starts[k])
        length = start * (self.T_mult - 1) + self.T_0
        return cosine(self.base_lr, self.eta_min, step - start, length)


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

    def _formula(self, step: Scalar) -> Scalar:
        first_lr = self.max_lr / self.div_factor
        peak, last = self.pct_start * self.total_steps - 1, self.total_steps - 1
        corners = [(0.0, first_lr), (peak, self.max_lr), (last, first_lr / self.final_div_factor)]
        if self.three_phase:
            corners.insert(2, (2 * peak, first_lr))
        step = minimum(step, last)

        def phase(k: int) -> Scalar:
            (start, start_lr), (end, end_lr) = corners[k : k + 2]
            if end <= start:
                return end_lr
            curve = cosine if self.anneal_strategy == "cos" else line
            return where(step < end, curve(start_lr, end_lr, step - start, end - start), end_lr)

        return piecewise(step, [math.floor(end) + 1 for end, _ in corners[1:-1]], phase)
