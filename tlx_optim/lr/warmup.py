"""Schedules that begin with a warm-up."""

from __future__ import annotations

from collections.abc import Sequence

from tlx_optim.arguments import choice, integer, real
from tlx_optim.lr.base import LRScheduler, as_part, value_at
from tlx_optim.lr.checks import decay_factor, rising_steps
from tlx_optim.lr.cyclic import CosineAnnealingDecay, cosine
from tlx_optim.lr.decay import MultiStepDecay, line
from tlx_optim.scalars import Scalar, maximum, piecewise, where


class LinearWarmup(LRScheduler):
    """A line from `start_lr` towards `end_lr`; then `learning_rate`, a number or a schedule.

    The schedule's own clock starts at 0 when the warm-up ends.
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
            raise ValueError(f"end_lr must be at least start_lr ({start_lr}), got {end_lr}")
        super().__init__(self.start_lr, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        def part(is_warm: int) -> Scalar:
            if is_warm:
                return value_at(self.learning_rate, step - self.warmup_steps)
            return line(self.start_lr, self.end_lr, step, self.warmup_steps)

        return piecewise(step, [self.warmup_steps], part)

    def _parts(self) -> list[float | LRScheduler]:
        return [self.learning_rate]


class NoamDecay(LRScheduler):
    """The Transformer schedule: a linear rise for `warmup_steps`, then a fall as 1 / sqrt(step)."""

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


class MultiStepLRWarmup(MultiStepDecay):
    """`MultiStepDecay` with its first `warmup_epochs` values replaced by a ramp."""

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
        self.warmup_epochs = integer("warmup_epochs", warmup_epochs, at_least=0)
        self.warmup_ratio = real("warmup_ratio", warmup_ratio, at_least=0, at_most=1)
        super().__init__(learning_rate, milestones, gamma, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        ramp = self.base_lr * _ramp(step, self.warmup_epochs, self.warmup_ratio)
        return where(step < self.warmup_epochs, ramp, super()._formula(step))


class CosineAnnealingLRWarmup(CosineAnnealingDecay):
    """`CosineAnnealingDecay` with its first `warmup_epochs` values replaced by a ramp."""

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
        self.warmup_epochs = integer("warmup_epochs", warmup_epochs, at_least=0)
        self.warmup_ratio = real("warmup_ratio", warmup_ratio, at_least=0, at_most=1)
        super().__init__(learning_rate, T_max, eta_min, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        ramp = self.base_lr * _ramp(step, self.warmup_epochs, self.warmup_ratio)
        return where(step < self.warmup_epochs, ramp, super()._formula(step))


class SchedulerWrapper(LRScheduler):
    """A ramp up to and including step `warmup_epochs`, then a decay chosen by name.

    "step" reads `milestones` and `multistep_gamma`. "poly", with `polystep_power`, and "cosine"
    reach 0 at step `max_iter`, or else at step `epochs`. One set of arguments serves all three,
    so that a single setting switches between them.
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
        if warmup_factor is not None:
            warmup_factor = real("warmup_factor", warmup_factor, at_least=0, at_most=1)
        if milestones is not None:
            milestones = rising_steps("milestones", milestones, repeats=True)
        elif self.scheduler_type == "step":
            raise ValueError('scheduler_type "step" needs milestones')
        self.epochs = integer("epochs", epochs, at_least=1)
        self.start_epoch = integer("start_epoch", start_epoch, at_least=0)
        self.warmup_epochs = integer("warmup_epochs", warmup_epochs, at_least=0)
        self.warmup_factor = warmup_factor
        self.max_iter = None if max_iter is None else integer("max_iter", max_iter, at_least=1)
        self.polystep_power = real("polystep_power", polystep_power, above=0)
        self.milestones = milestones
        self.multistep_gamma = decay_factor("multistep_gamma", multistep_gamma)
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
