"""Schedules that hold, fall in stairs, or follow one curve."""

from collections.abc import Callable, Sequence

from tlx_optim.common.arguments import flag, integer, real
from tlx_optim.common.scalars import Scalar, exp, maximum, piecewise, where
from tlx_optim.lr.checks import (
    decay_factor,
    function_of_step,
    listed,
    require_one_more,
    rising_steps,
    scalar,
)
from tlx_optim.lr.declaring import Resumable, argument, declared


def line(start: float, end: float, step: Scalar, length: float) -> Scalar:
    return start + (end - start) * step / length


@declared
class Constant(Resumable):
    """`learning_rate` at every step.

    `LRScheduler` describes the arguments.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr


@declared
class Linear(Resumable):
    """A straight line, which then holds its end.

    `LRScheduler` describes the other arguments.

    Args:
        start_lr: The value at step 0.
        end_lr: The value from step `steps` on.
        steps: The length of the line.
    """

    start_lr: float = argument(real, at_least=0)
    end_lr: float = argument(real, at_least=0)
    steps: int = argument(integer, at_least=1)

    def _check_arguments(self) -> None:
        self.base_lr = self.start_lr

    def _formula(self, step: Scalar) -> Scalar:
        on_the_way = line(self.start_lr, self.end_lr, step, self.steps)
        return where(step < self.steps, on_the_way, self.end_lr)


@declared
class StepDecay(Resumable):
    """Falls in even stairs: learning_rate · gamma^⌊step / step_size⌋.

    `LRScheduler` describes the other arguments.

    Args:
        step_size: The steps between two cuts.
        gamma: The factor of each cut, above 0 and at most 1.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    step_size: int = argument(integer, at_least=1)
    gamma: float = argument(decay_factor, default=0.1)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * self.gamma ** (step // self.step_size)


@declared
class MultiStepDecay(Resumable):
    """Multiplies the learning rate by `gamma` at each milestone.

    `LRScheduler` describes the other arguments.

    Args:
        milestones: The steps at which a cut takes effect, in rising order. One that is listed twice
            cuts twice.
        gamma: The factor of each cut, above 0 and at most 1.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    milestones: Sequence[int] = argument(rising_steps, repeats=True)
    gamma: float = argument(decay_factor, default=0.1)

    def _formula(self, step: Scalar) -> Scalar:
        return piecewise(step, self.milestones, lambda k: self.base_lr * self.gamma**k)


@declared
class PiecewiseDecay(Resumable):
    """`values[0]` at first, and `values[k + 1]` from step `boundaries[k]` on.

    `LRScheduler` describes the other arguments.

    Args:
        boundaries: The steps at which the value changes, in rising order.
        values: The learning rates: one more than there are boundaries.
    """

    boundaries: Sequence[int] = argument(rising_steps)
    values: Sequence[float] = argument(listed, each=real, at_least=0)

    def _check_arguments(self) -> None:
        require_one_more("values", self.values, self.boundaries)
        self.base_lr = self.values[0]

    def _formula(self, step: Scalar) -> Scalar:
        return piecewise(step, self.boundaries, lambda k: self.values[k])


@declared
class ExponentialDecay(Resumable):
    """learning_rate · gamma^step.

    `LRScheduler` describes the other arguments.

    Args:
        gamma: The factor of each step, above 0 and at most 1.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    gamma: float = argument(decay_factor)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * self.gamma**step


@declared
class NaturalExpDecay(Resumable):
    """learning_rate · exp(−gamma · step).

    `LRScheduler` describes the other arguments.

    Args:
        gamma: The rate of the decay: the value falls by a factor of e in 1 / gamma steps.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    gamma: float = argument(real, at_least=0)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * exp(-self.gamma * step)


@declared
class InverseTimeDecay(Resumable):
    """learning_rate / (1 + gamma · step).

    `LRScheduler` describes the other arguments.

    Args:
        gamma: The rate of the decay: the value has halved at step 1 / gamma.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    gamma: float = argument(real, at_least=0)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr / (1 + self.gamma * step)


#: The constructor knows it by its identity, so that an `end_lr=1e-4` of the user's is another.
_DEFAULT_END_LR = 0.0001


@declared
class PolynomialDecay(Resumable):
    """Goes from `learning_rate` to `end_lr` as (1 − step / decay_steps)^power, and then holds.

    `LRScheduler` describes the other arguments.

    Args:
        decay_steps: The step at which it reaches `end_lr`.
        end_lr: The last value. It must be given if `learning_rate` is under the default.
        power: The exponent; 1 is a straight line.
        cycle: Whether the end moves on to the next multiple of `decay_steps` whenever it is passed,
            in place of the hold.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    decay_steps: int = argument(integer, at_least=1)
    end_lr: float = argument(real, at_least=0, default=_DEFAULT_END_LR)
    power: float = argument(real, above=0, default=1.0)
    cycle: bool = argument(flag, default=False)

    def _check_arguments(self) -> None:
        if self.end_lr is _DEFAULT_END_LR and self.base_lr < self.end_lr:
            raise ValueError(
                f"learning_rate={self.base_lr} is under the default end_lr={self.end_lr}, so the "
                "rate would rise: pass end_lr="
            )

    def _formula(self, step: Scalar) -> Scalar:
        end = self.decay_steps
        if self.cycle:
            end = maximum(step + -step % end, end)
        share_left = maximum(end - step, 0) / end
        return self.end_lr + (self.base_lr - self.end_lr) * share_left**self.power


@declared
class LambdaDecay(Resumable):
    """learning_rate · lr_lambda(step). It runs only in Python, and has no config.

    `LRScheduler` describes the other arguments.

    Args:
        lr_lambda: A function of the step that returns a factor of at least 0.
    """

    base_lr: float = argument(real, at_least=0, alias="learning_rate")
    lr_lambda: Callable[[int], float] = argument(function_of_step)

    def get_lr(self) -> float:
        return self.base_lr * scalar("the result of lr_lambda", self.lr_lambda(self.last_epoch))
