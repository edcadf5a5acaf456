"""Schedules that hold, fall in stairs, or follow one curve."""

from collections.abc import Callable, Sequence

from tlx_optim.common.arguments import flag, integer, real
from tlx_optim.common.scalars import Scalar, exp, maximum, piecewise, where
from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.checks import (
    decay_factor,
    function_of_step,
    listed,
    require_one_more,
    rising_steps,
    scalar,
)


def line(start: float, end: float, step: Scalar, length: float) -> Scalar:
    return start + (end - start) * step / length


class Constant(LRScheduler):
    """`learning_rate` at every step.

    `LRScheduler` describes the arguments.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.Constant(0.1)
        >>> [round(schedule.at(step), 3) for step in range(3)]
        [0.1, 0.1, 0.1]
    """

    def __init__(self, learning_rate: float, last_epoch: int = -1, verbose: bool = False) -> None:
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr


class Linear(LRScheduler):
    """A straight line, which then holds its end.

    `LRScheduler` describes the other arguments.

    Args:
        start_lr: The value at step 0.
        end_lr: The value from step `steps` on.
        steps: The length of the line.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.Linear(1.0, 0.0, steps=4)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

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
    """Falls in even stairs: learning_rate · gamma^⌊step / step_size⌋.

    `LRScheduler` describes the other arguments.

    Args:
        step_size: The steps between two cuts.
        gamma: The factor of each cut, above 0 and at most 1.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.StepDecay(1.0, step_size=2, gamma=0.5)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [1.0, 1.0, 0.5, 0.5, 0.25, 0.25]
    """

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
    """Multiplies the learning rate by `gamma` at each milestone.

    `LRScheduler` describes the other arguments.

    Args:
        milestones: The steps at which a cut takes effect, in rising order. One that is listed twice
            cuts twice.
        gamma: The factor of each cut, above 0 and at most 1.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.MultiStepDecay(1.0, milestones=[1, 4], gamma=0.5)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [1.0, 0.5, 0.5, 0.5, 0.25, 0.25]
    """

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
    """`values[0]` at first, and `values[k + 1]` from step `boundaries[k]` on.

    `LRScheduler` describes the other arguments.

    Args:
        boundaries: The steps at which the value changes, in rising order.
        values: The learning rates: one more than there are boundaries.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.PiecewiseDecay(boundaries=[2, 3], values=[1.0, 0.3, 0.1])
        >>> [round(schedule.at(step), 3) for step in range(5)]
        [1.0, 1.0, 0.3, 0.1, 0.1]
    """

    def __init__(
        self,
        boundaries: Sequence[int],
        values: Sequence[float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.boundaries = rising_steps("boundaries", boundaries)
        self.values = listed("values", values, real, at_least=0)
        require_one_more("values", self.values, self.boundaries)
        super().__init__(self.values[0], last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return piecewise(step, self.boundaries, lambda k: self.values[k])


class ExponentialDecay(LRScheduler):
    """learning_rate · gamma^step.

    `LRScheduler` describes the other arguments.

    Args:
        gamma: The factor of each step, above 0 and at most 1.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.ExponentialDecay(1.0, gamma=0.5)
        >>> [round(schedule.at(step), 3) for step in range(4)]
        [1.0, 0.5, 0.25, 0.125]
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = decay_factor("gamma", gamma)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * self.gamma**step


class NaturalExpDecay(LRScheduler):
    """learning_rate · exp(−gamma · step).

    `LRScheduler` describes the other arguments.

    Args:
        gamma: The rate of the decay: the value falls by a factor of e in 1 / gamma steps.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.NaturalExpDecay(1.0, gamma=0.5)
        >>> [round(schedule.at(step), 3) for step in range(4)]
        [1.0, 0.607, 0.368, 0.223]
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = real("gamma", gamma, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr * exp(-self.gamma * step)


class InverseTimeDecay(LRScheduler):
    """learning_rate / (1 + gamma · step).

    `LRScheduler` describes the other arguments.

    Args:
        gamma: The rate of the decay: the value has halved at step 1 / gamma.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.InverseTimeDecay(1.0, gamma=1.0)
        >>> [round(schedule.at(step), 3) for step in range(4)]
        [1.0, 0.5, 0.333, 0.25]
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = real("gamma", gamma, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def _formula(self, step: Scalar) -> Scalar:
        return self.base_lr / (1 + self.gamma * step)


#: The constructor compares with it by `is`, to tell it from an `end_lr=1e-4` that the user passes.
_DEFAULT_END_LR = 0.0001


class PolynomialDecay(LRScheduler):
    """Goes from `learning_rate` to `end_lr` as (1 − step / decay_steps)^power, and then holds.

    `LRScheduler` describes the other arguments.

    Args:
        decay_steps: The step at which it reaches `end_lr`.
        end_lr: The last value. It must be given if `learning_rate` is under the default.
        power: The exponent; 1 is a straight line.
        cycle: Whether the end moves on to the next multiple of `decay_steps` whenever it is passed,
            in place of the hold.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.PolynomialDecay(1.0, decay_steps=4, end_lr=0.0, power=2)
        >>> [round(schedule.at(step), 3) for step in range(6)]
        [1.0, 0.562, 0.25, 0.062, 0.0, 0.0]
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = _DEFAULT_END_LR,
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


class LambdaDecay(LRScheduler):
    """learning_rate · lr_lambda(step). It runs only in Python, and has no config.

    `LRScheduler` describes the other arguments.

    Args:
        lr_lambda: A function of the step that returns a factor of at least 0.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.LambdaDecay(0.1, lambda step: 1 / (1 + step))
        >>> [round(schedule.at(step), 3) for step in range(4)]
        [0.1, 0.05, 0.033, 0.025]
    """

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.lr_lambda = function_of_step("lr_lambda", lr_lambda)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * scalar("the result of lr_lambda", self.lr_lambda(self.last_epoch))
