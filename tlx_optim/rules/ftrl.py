"""FTRL-Proximal (McMahan et al., 2013)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar
from tlx_optim.ir.rule import DecayRule, bounded, is_positive
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class FtrlRule(DecayRule):
    lr_power: float = bounded(at_most=0)
    initial_accumulator_value: float = bounded(at_least=0)
    l1_regularization_strength: float = bounded(at_least=0)
    l2_regularization_strength: float = bounded(at_least=0)
    beta: float = bounded(at_least=0)
    l2_shrinkage_regularization_strength: float = bounded(at_least=0)

    conventions = ("torch", "keras", "mindspore")

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value, "linear": 0.0}

    def exact_slots(self) -> tuple[str, ...]:
        # The weight is solved from it afresh, and it never forgets an error.
        return ("linear",)

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        # The formula divides by lr. At 0 the slots take the gradient in and the weight stays.
        # The tiny term also keeps the quotient within float32 as a schedule nears 0.
        moving = is_positive(lr)
        return {"moving": moving, "inverse_lr": moving / (lr + 1e-25)}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, old_total: Value, linear: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        square = g * g
        total = old_total + square
        if self.lr_power == -0.5:
            # The difference of two close roots, in a form that keeps its digits.
            sigma = ops.sqrt(total)
            growth = ops.where(total == 0, 0, square / (sigma + ops.sqrt(old_total)))
        else:
            sigma = total**-self.lr_power
            growth = sigma - old_total**-self.lr_power
        g = g + 2 * self.l2_shrinkage_regularization_strength * w
        linear = linear + (g - k.inverse_lr * (growth * w))
        quadratic = k.inverse_lr * (sigma + self.beta) + 2 * self.l2_regularization_strength
        l1 = self.l1_regularization_strength
        excess = ops.minimum(ops.maximum(linear, -l1), l1) - linear
        solved = ops.where(excess == 0, 0, excess / quadratic)
        return ops.where(k.moving > 0, solved, w), total, linear


class Ftrl(Optimizer):
    """FTRL-Proximal, whose L1 penalty makes weights exactly 0.

    Equal to `keras.optimizers.Ftrl`, with weight decay added to the gradient.

    ```text
    g += λ·w
    σ(a) = a^(−lr_power)
    z += g + 2·l2_shrinkage·w − (σ(a + g²) − σ(a))·w / lr
    a += g²
    w = (clamp(z, −l1, l1) − z) / ((σ(a) + beta) / lr + 2·l2)
    ```

    Each weight is computed anew from its slots, in proportion to `lr`, so a decaying schedule
    shrinks the weights. At `lr=0` the weight stays, and the slots take the gradient in.

    Args:
        lr_power: At most 0: how fast a value's rate falls as a grows. At 0 it does not fall.
        initial_accumulator_value: The first value of a.
        l1_regularization_strength: l1. A value whose |z| is no larger becomes 0.
        l2_regularization_strength: l2, a penalty in the denominator.
        beta: Added to σ(a), which limits the first steps.
        l2_shrinkage_regularization_strength: l2_shrinkage, an L2 penalty that joins the gradient in
            z, but not in a.
        weight_decay: λ, an L2 penalty that joins the gradient in both.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([0.0, 0.0])
        >>> opt = tlx_optim.Ftrl(lr=0.1, l1_regularization_strength=1.0)
        >>> opt.apply_gradients([(np.array([0.5, -4.0]), w)])
        >>> w.round(3)  # The small gradient leaves its weight at 0.
        array([0.   , 0.075])

    References:
        McMahan et al. (2013), "Ad Click Prediction: a View from the Trenches".
        <https://research.google.com/pubs/archive/41159.pdf>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        beta: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(FtrlRule, locals()), lr, grad_clip, **options)
