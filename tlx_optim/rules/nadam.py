"""Nadam (Dozat, 2016)."""

import math
from dataclasses import dataclass

import numpy as np

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar, Traced, one_minus_power, where
from tlx_optim.ir.rule import OptionalDecoupling, bounded
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate

MOMENTUM_DECAY = 0.004
# Each term of the series below is under half of the one before, so this many reach float64's limit.
_SERIES_TERMS = 48
#: What float32 can do to the running product.
_ROUNDING = 2e-7


@dataclass(frozen=True, kw_only=True)
class NadamRule(OptionalDecoupling, MomentsRule):
    momentum_decay: float = bounded(at_least=0)

    conventions = ("torch", "keras", "paddle", "optax")

    def __post_init__(self) -> None:
        super().__post_init__()
        owner = {"keras": "Keras", "optax": "optax"}.get(self.convention)
        if owner and self.momentum_decay != MOMENTUM_DECAY:
            raise ValueError(
                f"{owner}'s Nadam has no momentum_decay: leave it or the convention out"
            )

    @property
    def _ratio(self) -> float:
        return 0.96 if self.convention == "keras" else 0.96**self.momentum_decay

    def _mu(self, t: Scalar) -> Scalar:
        """The momentum, which in optax does not warm up."""
        return self.beta_1 * (1 if self.convention == "optax" else 1 - 0.5 * self._ratio**t)

    def tallies(self) -> tuple[str, ...]:
        return () if self.convention == "optax" else ("mu_product",)

    def _optional_numbers(self) -> tuple[str, ...]:
        return self.tallies()

    def _steady_product(self, t: Scalar) -> Scalar:
        """The product of every mu so far under a fixed beta_1, by the series of log(1 - x)."""
        if (q := self._ratio) == 1 or self.convention == "optax":
            return self._mu(0) ** t
        first, power = one_minus_power(q, t), q**t
        log_product: Scalar = 0
        factor = first
        for n in range(1, _SERIES_TERMS):
            log_product = log_product - (0.5 * q) ** n / n / (1 - q**n) * factor
            factor = first + power * factor  # 1 - q**(n * t) for the next n, as a sum of positives.
        return self.beta_1**t * math.e**log_product

    def scalars(self, t: Scalar, lr: Scalar, mu_product: Scalar = 0.0) -> dict[str, Scalar]:
        mu, next_mu = self._mu(t), self._mu(t + 1)
        steady, c2 = self._steady_product(t), self.corrections(t)[1]
        # The running product counts where a schedule of beta_1 has moved it. 0 means it is unknown.
        running = where(mu_product > 0, mu_product * mu, steady)
        product = where(abs(running - steady) > _ROUNDING, running, steady)
        return {
            # As torch keeps it, so that a run goes through torch's state dict unchanged.
            "mu_product": product if isinstance(product, Traced) else float(np.float32(product)),
            "gradient_step": lr * c2 * (1 - mu) / (1 - product),
            "mean_step": lr * c2 * next_mu / (1 - product * next_mu),
            "eps": self.eps * c2,
        }

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, m: Value, v: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        return w - (k.gradient_step * g + k.mean_step * m) / (ops.sqrt(v) + k.eps), m, v


class Nadam(Optimizer):
    """`Adam` with Nesterov momentum. Equal to `torch.optim.NAdam`, which has another default `lr`.

    ```text
    g += λ·w
    m = β1·m + (1 − β1)·g
    v = β2·v + (1 − β2)·g²          c2 = 1 − β2ᵗ
    μₜ = β1·(1 − 0.96^(momentum_decay·t) / 2)
    P = μ₁·…·μₜ
    w −= lr·((1 − μₜ)·g / (1 − P) + μₜ₊₁·m / (1 − P·μₜ₊₁)) / (√(v/c2) + eps)
    ```

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of the mean of their squares.
        eps: Added to the root in the denominator.
        weight_decay: λ, an L2 penalty that joins the gradient.
        decoupled_weight_decay: Whether to decay as `AdamW` does: w *= 1 − lr·λ.
        momentum_decay: How fast μ rises from β1/2 to β1. The conventions "keras" and "optax" take
            only the default.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Nadam(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.894, 2.106])

    References:
        Dozat (2016), "Incorporating Nesterov Momentum into Adam".
        <https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ>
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
        momentum_decay: float = MOMENTUM_DECAY,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(NadamRule, locals()), lr, grad_clip, **options)
