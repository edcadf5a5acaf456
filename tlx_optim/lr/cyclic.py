"""Cosine and one-cycle schedules."""

import math

from tlx_optim.common.arguments import choice, flag, integer, real
from tlx_optim.common.scalars import Scalar, Traced, cos, minimum, piecewise, where
from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.checks import require_floor
from tlx_optim.lr.decay import line


def cosine(start: float, end: float, step: Scalar, length: float) -> Scalar:
    """Half a cosine wave, from `start` at step 0 to `end` at step `length`, and then back."""
    # The remainder keeps the angle exact at very late steps.
    angle = math.pi * (step % (2 * length)) / length
    return end + (start - end) * (1 + cos(angle)) / 2


class CosineAnnealingDecay(LRScheduler):
    """Half a cosine wave, from `learning_rate` down to `eta_min`. After that it rises again.

    `LRScheduler` describes the other arguments.

    Args:
        T_max: The step at which it reaches `eta_min`.
        eta_min: The least value, at most `learning_rate`.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.CosineAnnealingDecay(1.0, T_max=4)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [1.0, 0.854, 0.5, 0.146, 0.0, 0.146]
    """

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max = integer("T_max", T_max, at_least=1)
        self.eta_min = real("eta_min", eta_min, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)
        require_floor("eta_min", self.eta_min, self.base_lr)

    def _formula(self, step: Scalar) -> Scalar:
        return cosine(self.base_lr, self.eta_min, step, self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """A cosine from `learning_rate` towards `eta_min` that starts again, round after round.

    `LRScheduler` describes the other arguments.

    Args:
        T_0: The length of the first round.
        T_mult: A whole number: each round is so many times as long as the one before.
        eta_min: The value that each round falls towards, at most `learning_rate`.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.CosineAnnealingWarmRestarts(1.0, T_0=2, T_mult=2)
        >>> [round(schedule.at(step), 3) for step in range(7)]
        [1.0, 0.5, 1.0, 0.854, 0.5, 0.146, 1.0]

    References:
        Loshchilov and Hutter (2017), "SGDR: Stochastic Gradient Descent with Warm Restarts".
        <https://arxiv.org/abs/1608.03983>
    """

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
        self.eta_min = real("eta_min", eta_min, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)
        require_floor("eta_min", self.eta_min, self.base_lr)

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
    """Rises to a peak, falls far below its first value, and holds. Momentum is not cycled.

    `LRScheduler` describes the other arguments.

    Args:
        max_lr: The peak.
        total_steps: The length of the cycle, which reaches its last value at `total_steps - 1`.
        pct_start: The share of the steps in which it rises: up to 1, or 0.5 with `three_phase`.
        anneal_strategy: The curve of each phase: "cos" or "linear".
        div_factor: The first value is `max_lr` divided by this.
        final_div_factor: The last value is the first divided by this.
        three_phase: Whether it first falls back to the first value, as fast as it rose.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.OneCycle(1.0, total_steps=8, pct_start=0.5)
        >>> [round(schedule.at(step), 3) for step in range(8)]
        [0.04, 0.28, 0.76, 1.0, 0.854, 0.5, 0.146, 0.0]

    References:
        Smith and Topin (2017), "Super-Convergence: Very Fast Training of Neural Networks Using
        Large Learning Rates". <https://arxiv.org/abs/1708.07120>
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
        self.pct_start = real("pct_start", pct_start, at_least=0)
        self.anneal_strategy = choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.div_factor = real("div_factor", div_factor, at_least=1)
        self.final_div_factor = real("final_div_factor", final_div_factor, above=0)
        self.three_phase = flag("three_phase", three_phase)
        real("pct_start", self.pct_start, at_most=0.5 if self.three_phase else 1)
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
