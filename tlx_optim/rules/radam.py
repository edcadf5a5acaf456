"""RAdam (Liu et al., 2020)."""

import math
from dataclasses import dataclass
from typing import Any

from tlx_optim.common.scalars import (
    SMALL_EXPONENT,
    is_float32,
    maximum,
    one_minus_power,
    polynomial,
    where,
)
from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import OptionalDecoupling
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import RuleOptimizer

#: Up to this length of the moving average, the variance of Adam's step has no bound.
_TOO_SHORT = 5


@dataclass(frozen=True)
class RAdamRule(OptionalDecoupling, MomentsRule):
    conventions = ("torch", "paddle", "optax")

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c1, c2 = self.corrections(t)
        limit = 2 / (1 - self.beta_2) - 1
        length = self._length(t, limit)
        rectifier = (_precision(length) / _precision(limit)) ** 0.5
        return {
            "plain_step": where(length > _TOO_SHORT, 0, lr / c1),
            "adaptive_step": where(length > _TOO_SHORT, lr / c1 * c2 * rectifier, 0),
            "eps": self.eps * c2,
        }

    def _length(self, t: Any, limit: float) -> Any:
        """Early on it is the small difference of two large numbers, so float32 takes its series."""
        length = limit - 2 * t * self.beta_2**t / one_minus_power(self.beta_2, t)
        if not (is_float32(t) and self.beta_2):
            return length
        rate = -math.log(self.beta_2)
        x = rate * t
        series = limit - 2 / rate + t * polynomial(x, (1, -1 / 6, 0, 1 / 360, 0, -1 / 15120))
        return where(x < SMALL_EXPONENT, series, length)

    def update(self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        eps = k.eps if self.convention == "optax" else self.eps
        return w - k.plain_step * m - k.adaptive_step * (m / (ops.sqrt(v) + eps)), m, v


def _precision(length: Any) -> Any:
    length = maximum(length, _TOO_SHORT)
    return (length - 4) * (length - 2) / length


class RAdam(RuleOptimizer, rule=RAdamRule):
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

    References:
        Liu et al. (2020), "On the Variance of the Adaptive Learning Rate and Beyond".
        <https://arxiv.org/abs/1908.03265>
    """
