"""Schedules that begin with a warm-up."""

import math
from collections.abc import Sequence

from tlx_optim.common.arguments import choice, integer, real
from tlx_optim.common.scalars import Scalar, cos, maximum, piecewise, where
from tlx_optim.lr.base import LRScheduler, as_part, value_at
from tlx_optim.lr.checks import decay_factor, optional, rising_steps
from tlx_optim.lr.cyclic import CosineAnnealingDecay, cosine
from tlx_optim.lr.decay import MultiStepDecay, line

_CURVES = ("linear", "cosine", "1-sqrt")


class LinearWarmup(LRScheduler):
    """A straight line, and then a number or another schedule.

    `LRScheduler` describes the other arguments.

    Args:
        learning_rate: What follows the warm-up. A schedule begins at its own step 0.
        warmup_steps: The step at which `learning_rate` takes over; 0 for no warm-up.
        start_lr: The value at step 0.
        end_lr: The value that the line would reach at `warmup_steps`, at least `start_lr`.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.LinearWarmup(1.0, warmup_steps=4, start_lr=0.0, end_lr=1.0)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.learning_rate = as_part("learning_rate", learning_rate)
        self.warmup_steps = integer("warmup_steps", warmup_steps, at_least=0)
        self.start_lr = real("start_lr", start_lr, at_least=0)
        self.end_lr = real("end_lr", end_lr, at_least=0)
        if self.end_lr < self.start_lr:
            raise ValueError(
                f"end_lr must be at least start_lr ({self.start_lr}), got {self.end_lr}"
            )
        super().__init__(self.start_lr, last_epoch, verbose)

    def _inner_schedules(self) -> Sequence[float | LRScheduler]:
        return [self.learning_rate]

    def _formula(self, step: Scalar) -> Scalar:
        def part(is_warm: int) -> Scalar:
            if is_warm:
                return value_at(self.learning_rate, step - self.warmup_steps)
            return line(self.start_lr, self.end_lr, step, self.warmup_steps)

        return piecewise(step, [self.warmup_steps], part)


class NoamDecay(LRScheduler):
    """The Transformer's schedule: a linear rise from 0, then a fall as 1 / √step.

    `LRScheduler` describes the other arguments.

    Args:
        d_model: The model's width. Every value is divided by its root.
        warmup_steps: The step of the peak, at least 1.
        learning_rate: A factor: the peak is learning_rate / √(d_model · warmup_steps).

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.NoamDecay(d_model=4, warmup_steps=4)
        >>> [round(schedule.at(step), 3) for step in range(7)]
        [0.0, 0.062, 0.125, 0.188, 0.25, 0.224, 0.204]

    References:
        Vaswani et al. (2017), "Attention Is All You Need". <https://arxiv.org/abs/1706.03762>
    """

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        learning_rate: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.d_model = real("d_model", d_model, above=0)
        self.warmup_steps = integer("warmup_steps", warmup_steps, at_least=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        rise, fall = step * self.warmup_steps**-1.5, maximum(step, 1) ** -0.5
        return self.base_lr * self.d_model**-0.5 * where(step < self.warmup_steps, rise, fall)


class WarmupStableDecay(LRScheduler):
    """A rise to `learning_rate`, a plateau, and a fall: transformers' `get_wsd_schedule`.

    `LRScheduler` describes the other arguments.

    Args:
        warmup_steps: The length of the rise.
        stable_steps: The length of the plateau.
        decay_steps: The length of the fall.
        warmup_type: The curve of the rise: "linear", "cosine" or "1-sqrt".
        decay_type: The curve of the fall, of the same three.
        min_lr_ratio: The first value, and the one after the fall, as a share of `learning_rate`.
        num_cycles: The waves in a cosine fall; 0.5 goes down once.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.WarmupStableDecay(1.0, warmup_steps=2, stable_steps=2, decay_steps=2)
        >>> [round(schedule.at(step), 3) for step in range(7)]
        [0.0, 0.5, 1.0, 1.0, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        learning_rate: float,
        warmup_steps: int,
        stable_steps: int,
        decay_steps: int,
        warmup_type: str = "linear",
        decay_type: str = "cosine",
        min_lr_ratio: float = 0.0,
        num_cycles: float = 0.5,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.warmup_steps = integer("warmup_steps", warmup_steps, at_least=0)
        self.stable_steps = integer("stable_steps", stable_steps, at_least=0)
        self.decay_steps = integer("decay_steps", decay_steps, at_least=0)
        self.warmup_type = choice("warmup_type", warmup_type, _CURVES)
        self.decay_type = choice("decay_type", decay_type, _CURVES)
        self.min_lr_ratio = real("min_lr_ratio", min_lr_ratio, at_least=0, at_most=1)
        self.num_cycles = real("num_cycles", num_cycles, above=0)
        if self.num_cycles != 0.5 and self.decay_type != "cosine":
            raise ValueError('num_cycles has an effect only with decay_type="cosine"')
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        falls_at = self.warmup_steps + self.stable_steps

        def share(phase: int) -> Scalar:
            if phase == 0:
                left = (self.warmup_steps - step) / max(self.warmup_steps, 1)
                return _fall(self.warmup_type, left, 0.5)
            if phase == 2:
                done = (step - falls_at) / max(self.decay_steps, 1)
                return _fall(self.decay_type, done, self.num_cycles)
            return 1.0 if phase == 1 else 0.0

        ends = [self.warmup_steps, falls_at, falls_at + self.decay_steps]
        floor = self.min_lr_ratio
        return self.base_lr * (floor + (1 - floor) * piecewise(step, ends, share))


def _fall(curve: str, done: Scalar, cycles: float) -> Scalar:
    """From 1 to 0, as `done` goes from 0 to 1."""
    if curve == "cosine":
        return (1 + cos(2 * math.pi * cycles * done)) / 2
    return 1 - (done if curve == "linear" else maximum(done, 0) ** 0.5)


class _Ramped(LRScheduler):
    """A mixin that replaces the first values of the schedule after it among the bases."""

    def _set_ramp(self, warmup_epochs: int, warmup_ratio: float) -> None:
        self.warmup_epochs = integer("warmup_epochs", warmup_epochs, at_least=0)
        self.warmup_ratio = real("warmup_ratio", warmup_ratio, at_least=0, at_most=1)

    def _formula(self, step: Scalar) -> Scalar:
        ramp = self.base_lr * _ramp(step, self.warmup_epochs, self.warmup_ratio)
        return where(step < self.warmup_epochs, ramp, super()._formula(step))


class MultiStepLRWarmup(_Ramped, MultiStepDecay):
    """`MultiStepDecay` with its first values replaced by a ramp.

    Milestones count from step 0, not from the end of the ramp. `MultiStepDecay` and `LRScheduler`
    describe the other arguments.

    Args:
        warmup_epochs: The length of the ramp, learning_rate · step / warmup_epochs; 0 for none.
        warmup_ratio: The ramp's value at step 0 alone, as a share of `learning_rate`.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.MultiStepLRWarmup(1.0, milestones=[4], warmup_epochs=2)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [0.01, 0.5, 1.0, 1.0, 0.1, 0.1]
    """

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[int],
        gamma: float = 0.1,
        warmup_epochs: int = 5,
        warmup_ratio: float = 0.01,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self._set_ramp(warmup_epochs, warmup_ratio)
        super().__init__(learning_rate, milestones, gamma, last_epoch, verbose)


class CosineAnnealingLRWarmup(_Ramped, CosineAnnealingDecay):
    """`CosineAnnealingDecay` with its first values replaced by a ramp.

    The cosine counts from step 0, not from the end of the ramp. `CosineAnnealingDecay` and
    `LRScheduler` describe the other arguments.

    Args:
        warmup_epochs: The length of the ramp, learning_rate · step / warmup_epochs; 0 for none.
        warmup_ratio: The ramp's value at step 0 alone, as a share of `learning_rate`.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.CosineAnnealingLRWarmup(1.0, T_max=6, warmup_epochs=2)
        >>> [round(schedule.at(step), 3) for step in range(7)]
        [0.01, 0.5, 0.75, 0.5, 0.25, 0.067, 0.0]
    """

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        warmup_epochs: int = 5,
        warmup_ratio: float = 0.01,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self._set_ramp(warmup_epochs, warmup_ratio)
        super().__init__(learning_rate, T_max, eta_min, last_epoch, verbose)


class SchedulerWrapper(LRScheduler):
    """A ramp to `learning_rate`, then a decay that is chosen by name and counts from step 0.

    One set of arguments serves all three decays, so that a single setting switches between them.

    Args:
        scheduler_type: "step", "poly" or "cosine".
        learning_rate: The value at the end of the ramp, which the decay scales.
        epochs: The step at which "poly" and "cosine" reach 0. The cosine then rises again.
        start_epoch: The step to start at.
        warmup_epochs: The last step of the ramp, learning_rate · step / warmup_epochs; 0 for none.
        warmup_factor: The ramp's value at step 0 alone, as a share of `learning_rate`; None for 0.
        max_iter: If given, it stands for `epochs`.
        polystep_power: The exponent of "poly".
        milestones: The steps at which "step" cuts the value. That type needs them.
        multistep_gamma: The factor of each cut, above 0 and at most 1.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.SchedulerWrapper("poly", 1.0, epochs=5, warmup_epochs=2)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [0.0, 0.5, 1.0, 0.4, 0.2, 0.0]
    """

    def __init__(
        self,
        scheduler_type: str,
        learning_rate: float,
        epochs: int,
        start_epoch: int = 0,
        warmup_epochs: int = 5,
        warmup_factor: float | None = None,
        max_iter: int | None = None,
        polystep_power: float = 1,
        milestones: Sequence[int] | None = None,
        multistep_gamma: float = 0.5,
    ) -> None:
        self.scheduler_type = choice("scheduler_type", scheduler_type, ("step", "poly", "cosine"))
        self.epochs = integer("epochs", epochs, at_least=1)
        self.start_epoch = integer("start_epoch", start_epoch, at_least=0)
        self.warmup_epochs = integer("warmup_epochs", warmup_epochs, at_least=0)
        self.warmup_factor = optional(real, "warmup_factor", warmup_factor, at_least=0, at_most=1)
        self.max_iter = optional(integer, "max_iter", max_iter, at_least=1)
        self.polystep_power = real("polystep_power", polystep_power, above=0)
        self.milestones = optional(rising_steps, "milestones", milestones, repeats=True)
        self.multistep_gamma = decay_factor("multistep_gamma", multistep_gamma)
        if self.scheduler_type == "step" and self.milestones is None:
            raise ValueError('scheduler_type "step" needs milestones')
        super().__init__(learning_rate, self.start_epoch - 1)

    def _formula(self, step: Scalar) -> Scalar:
        end, warm = self.max_iter or self.epochs, self.warmup_epochs
        if self.scheduler_type == "step":
            share = piecewise(step, self.milestones or (), lambda k: self.multistep_gamma**k)
        elif self.scheduler_type == "poly":
            share = (maximum(end - step, 0) / end) ** self.polystep_power
        else:
            share = cosine(1.0, 0.0, step, end)
        if warm:
            share = where(step <= warm, _ramp(step, warm, self.warmup_factor or 0.0), share)
        return self.base_lr * share


def _ramp(step: Scalar, length: int, first: float) -> Scalar:
    return where(step > 0, step / max(length, 1), first)
