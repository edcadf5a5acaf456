"""RAdam (Liu et al., 2020)."""

import math
from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import (
    SMALL_EXPONENT,
    Scalar,
    is_float32,
    maximum,
    one_minus_power,
    polynomial,
    where,
)
from tlx_optim.ir.rule import OptionalDecoupling
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate

#: Up to this length of the moving average, the variance of Adam's step has no bound.
_TOO_SHORT = 5


@dataclass(frozen=True, kw_only=True)
class RAdamRule(OptionalDecoupling, MomentsRule):
    conventions = ("torch", "paddle", "optax")

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        c1, c2 = self.corrections(t)
        limit = 2 / (1 - self.beta_2) - 1
        length = self._length(t, limit)
        rectifier = (_precision(length) / _precision(limit)) ** 0.5
        return {
            "plain_step": where(length > _TOO_SHORT, 0, lr / c1),
            "adaptive_step": where(length > _TOO_SHORT, lr / c1 * c2 * rectifier, 0),
            "eps": self.eps * c2,
        }

    def _length(self, t: Scalar, limit: float) -> Scalar:
        """Early on it is the small difference of two large numbers, so float32 takes its series."""
        length = limit - 2 * t * self.beta_2**t / one_minus_power(self.beta_2, t)
        if not (is_float32(t) and self.beta_2):
            return length
        rate = -math.log(self.beta_2)
        x = rate * t
        series = limit - 2 / rate + t * polynomial(x, (1, -1 / 6, 0, 1 / 360, 0, -1 / 15120))
        return where(x < SMALL_EXPONENT, series, length)

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, m: Value, v: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        eps = k.eps if self.convention == "optax" else self.eps
        return w - k.plain_step * m - k.adaptive_step * (m / (ops.sqrt(v) + eps)), m, v


def _precision(length: Scalar) -> Scalar:
    length = maximum(length, _TOO_SHORT)
    return (length - 4) * (length - 2) / length


class RAdam(Optimizer):
    """Rectified `Adam`, which damps the first adaptive steps. Equal to `torch.optim.RAdam`.

    ```text
    g += λ·w
    m = β1·m + (1 − β1)·g           c1 = 1 − β1ᵗ
    v = β2·v + (1 − β2)·g²          c2 = 1 − β2ᵗ
    ρ∞ = 2/(1 − β2) − 1
    ρ = ρ∞ − 2t·β2ᵗ/c2              f(x) = (x − 4)(x − 2)/x
    w −= lr·m/c1                                        while ρ ≤ 5
    w −= lr·(m/c1)·√(c2·f(ρ)/f(ρ∞)) / (√v + eps)        from then on
    ```

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of the mean of their squares.
        eps: Added to the root in the denominator.
        weight_decay: λ, an L2 penalty that joins the gradient.
        decoupled_weight_decay: Whether to decay as `AdamW` does: w *= 1 − lr·λ.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.RAdam(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)  # The first steps are those of SGD with momentum.
        array([0.7, 2.4])

    References:
        Liu et al. (2020), "On the Variance of the Adaptive Learning Rate and Beyond".
        <https://arxiv.org/abs/1908.03265>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(RAdamRule, locals()), lr, grad_clip, **options)
