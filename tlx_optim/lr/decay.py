"""Schedules that hold, fall in stairs, or follow one curve."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tlx_optim.arguments import flag, integer, real
from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.checks import decay_factor, listed, rising_steps, scalar
from tlx_optim.scalars import Scalar, exp, maximum, piecewise, where


def line(start: float, end: float, step: Scalar, length: float) -> Scalar:
    return start + (end - start) * step / length


class Constant(LRScheduler):
    """The same value at every step."""

    def __init__(self, learning_rate: float, last_epoch: int = -1, verbose: bool = False) -> None:
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr


class Linear(LRScheduler):
    """A straight line from `start_lr` at step 0 to `end_lr` at step `steps`, which then holds."""

    def __init__(
        self,
        start_lr: float,
        end_lr: float,
        steps: int,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.start_lr = real("start_lr", start_lr, at_least=0)
        self.end_lr = real("end_lr", end_lr, at_least=0)
        self.steps = integer("steps", steps, at_least=1)
        super().__init__(self.start_lr, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        on_the_way = line(self.start_lr, self.end_lr, step, self.steps)
        return where(step < self.steps, on_the_way, self.end_lr)


class StepDecay(LRScheduler):
    """Multiplies the learning rate by `gamma` every `step_size` steps."""

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.step_size = integer("step_size", step_size, at_least=1)
        self.gamma = decay_factor("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * self.gamma ** (step // self.step_size)


class MultiStepDecay(LRScheduler):
    """Multiplies the learning rate by `gamma` at each milestone."""

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones = rising_steps("milestones", milestones, repeats=True)
        self.gamma = decay_factor("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return piecewise(step, self.milestones, lambda k: self.base_lr * self.gamma**k)


class PiecewiseDecay(LRScheduler):
    """`values[0]` at first, and `values[k + 1]` from step `boundaries[k]` on."""

    def __init__(
        self,
        boundaries: Sequence[int],
        values: Sequence[float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.boundaries = rising_steps("boundaries", boundaries)
        self.values = [
            real(f"values[{i}]", value, at_least=0)
            for i, value in enumerate(listed("values", values))
        ]
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                "there must be one more of values than of boundaries, "
                f"got {len(self.values)} and {len(self.boundaries)}"
            )
        super().__init__(self.values[0], last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return piecewise(step, self.boundaries, lambda k: self.values[k])


class ExponentialDecay(LRScheduler):
    """learning_rate · gamma^step."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = decay_factor("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * self.gamma**step


class NaturalExpDecay(LRScheduler):
    """learning_rate · exp(−gamma · step)."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = real("gamma", gamma, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * exp(-self.gamma * step)


class InverseTimeDecay(LRScheduler):
    """learning_rate / (1 + gamma · step)."""

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = real("gamma", gamma, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr / (1 + self.gamma * step)


class PolynomialDecay(LRScheduler):
    """Goes from `learning_rate` to `end_lr` as (1 − step / decay_steps)^power, and then holds.

    With `cycle`, the end moves on to the next multiple of `decay_steps` whenever it is passed.
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps = integer("decay_steps", decay_steps, at_least=1)
        self.end_lr = real("end_lr", end_lr, at_least=0)
        self.power = real("power", power, above=0)
        self.cycle = flag("cycle", cycle)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        end = self.decay_steps
        if self.cycle:
            end = maximum(step + -step % end, end)
        share_left = maximum(end - step, 0) / end
        return self.end_lr + (self.base_lr - self.end_lr) * share_left**self.power


class LambdaDecay(LRScheduler):
    """learning_rate · lr_lambda(step)."""

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if not callable(lr_lambda):
            raise TypeError(f"lr_lambda must be a function of the step, got {lr_lambda!r}")
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * scalar("the result of lr_lambda", self.lr_lambda(self.last_epoch))
