"""Schedules that begin with a warm-up."""

import math
from collections.abc import Sequence

from tlx_optim.common.arguments import choice, integer, real
from tlx_optim.common.scalars import Scalar, cos, maximum, piecewise, where
from tlx_optim.lr.base import LRScheduler, as_part, value_at
from tlx_optim.lr.checks import decay_factor, optional, rising_steps
from tlx_optim.lr.cyclic import CosineAnnealingDecay, cosine
from tlx_optim.lr.decay import MultiStepDecay, line
from tlx_optim.lr.declaring import Declared, Resumable, argument, declared

_CURVES = ("linear", "cosine", "1-sqrt")


@declared
class LinearWarmup(Resumable):
    """A straight line, and then a number or another schedule.

    `LRScheduler` describes the other arguments.

    Args:
        learning_rate: What follows the warm-up. A schedule begins at its own step 0.
        warmup_steps: The step at which `learning_rate` takes over; 0 for no warm-up.
        start_lr: The value at step 0.
        end_lr: The value that the line would reach at `warmup_steps`, at least `start_lr`.
    """

    learning_rate: float | LRScheduler = argument(as_part)
    warmup_steps: int = argument(integer, at_least=0)
    start_lr: float = argument(real, at_least=0)
    end_lr: float = argument(real, at_least=0)

    def _check_arguments(self) -> None:
        if self.end_lr < self.start_lr:
            raise ValueError(
                f"end_lr must be at least start_lr ({self.start_lr}), got {self.end_lr}"
            )
        self.base_lr = self.start_lr

    def _formula(self, step: Scalar) -> Scalar:
        def part(is_warm: int) -> Scalar:
            if is_warm:
                return value_at(self.learning_rate, step - self.warmup_steps)
            return line(self.start_lr, self.end_lr, step, self.warmup_steps)

        return piecewise(step, [self.warmup_steps], part)


@declared
class NoamDecay(Resumable):
    """The Transformer's schedule: a linear rise from 0, then a fall as 1 / √step.

    `LRScheduler` describes the other arguments.

    Args:
        d_model: The model's width. Every value is divided by its root.
        warmup_steps: The step of the peak, at least 1.
        learning_rate: A factor: the peak is learning_rate / √(d_model · warmup_steps).

    References:
        Vaswani et al. (2017), "Attention Is All You Need". <https://arxiv.org/abs/1706.03762>
    """

    d_model: int = argument(real, above=0)
    warmup_steps: int = argument(integer, at_least=1)
    base_lr: float = argument(real, at_least=0, alias="learning_rate", default=1.0)

    def _formula(self, step: Scalar) -> Scalar:
        rise, fall = step * self.warmup_steps**-1.5, maximum(step, 1) ** -0.5
        return self.base_lr * self.d_model**-0.5 * where(step < self.warmup_steps, rise, fall)


@declared
class WarmupStableDecay(Resumable):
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
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    warmup_steps: int = argument(integer, at_least=0)
    stable_steps: int = argument(integer, at_least=0)
    decay_steps: int = argument(integer, at_least=0)
    warmup_type: str = argument(choice, options=_CURVES, default="linear")
    decay_type: str = argument(choice, options=_CURVES, default="cosine")
    min_lr_ratio: float = argument(real, at_least=0, at_most=1, default=0.0)
    num_cycles: float = argument(real, above=0, default=0.5)

    def _check_arguments(self) -> None:
        if self.num_cycles != 0.5 and self.decay_type != "cosine":
            raise ValueError('num_cycles has an effect only with decay_type="cosine"')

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


@declared
class _Ramped(Resumable):
    """Put before another schedule among the bases, it replaces that one's first values."""

    warmup_epochs: int = argument(integer, at_least=0, default=5)
    warmup_ratio: float = argument(real, at_least=0, at_most=1, default=0.01)

    def _formula(self, step: Scalar) -> Scalar:
        ramp = self.base_lr * _ramp(step, self.warmup_epochs, self.warmup_ratio)
        return where(step < self.warmup_epochs, ramp, super()._formula(step))


@declared
class MultiStepLRWarmup(_Ramped, MultiStepDecay):
    """`MultiStepDecay` with its first values replaced by a ramp.

    Milestones count from step 0, not from the end of the ramp. `MultiStepDecay` and `LRScheduler`
    describe the other arguments.

    Args:
        warmup_epochs: The length of the ramp, learning_rate · step / warmup_epochs; 0 for none.
        warmup_ratio: The ramp's value at step 0 alone, as a share of `learning_rate`.
    """


@declared
class CosineAnnealingLRWarmup(_Ramped, CosineAnnealingDecay):
    """`CosineAnnealingDecay` with its first values replaced by a ramp.

    The cosine counts from step 0, not from the end of the ramp. `CosineAnnealingDecay` and
    `LRScheduler` describe the other arguments.

    Args:
        warmup_epochs: The length of the ramp, learning_rate · step / warmup_epochs; 0 for none.
        warmup_ratio: The ramp's value at step 0 alone, as a share of `learning_rate`.
    """


@declared
class SchedulerWrapper(Declared):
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
    """

    scheduler_type: str = argument(choice, options=("step", "poly", "cosine"))
    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    epochs: int = argument(integer, at_least=1)
    start_epoch: int = argument(integer, at_least=0, default=0)
    warmup_epochs: int = argument(integer, at_least=0, default=5)
    warmup_factor: float | None = argument(optional(real), at_least=0, at_most=1, default=None)
    max_iter: int | None = argument(optional(integer), at_least=1, default=None)
    polystep_power: float = argument(real, above=0, default=1)
    milestones: Sequence[int] | None = argument(optional(rising_steps), repeats=True, default=None)
    multistep_gamma: float = argument(decay_factor, default=0.5)

    def _check_arguments(self) -> None:
        if self.scheduler_type == "step" and self.milestones is None:
            raise ValueError('scheduler_type "step" needs milestones')
        self.last_epoch = self.start_epoch - 1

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
