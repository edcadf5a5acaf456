"""Nadam (Dozat, 2016)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rules.adam import MomentsRule

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Each term of the series below is under half of the one before, so this many reach float64's limit.
_SERIES_TERMS = 48


@dataclass(frozen=True, kw_only=True)
class NadamRule(MomentsRule):
    conventions = ("torch", "keras", "paddle")

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        q = 0.96 if self.convention == "keras" else 0.96**0.004
        mu, next_mu = self.beta_1 * (1 - 0.5 * q**t), self.beta_1 * (1 - 0.5 * q ** (t + 1))
        # The product of every mu so far, from the power series of log(1 - x). A closed form needs
        # no state beside the step count.
        log_product = -sum(
            (0.5 * q) ** n / n / (1 - q**n) * (1 - (q**n) ** t) for n in range(1, _SERIES_TERMS)
        )
        product = self.beta_1**t * math.e**log_product
        c2 = self.corrections(t)[1]
        return {
            "gradient_step": lr * c2 * (1 - mu) / (1 - product),
            "mean_step": lr * c2 * next_mu / (1 - product * next_mu),
            "eps": self.eps * c2,
        }

    def update(self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        return w - (k.gradient_step * g + k.mean_step * m) / (ops.sqrt(v) + k.eps), m, v


class Nadam(Optimizer):
    """Nadam, equal to `torch.optim.NAdam`."""

    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        **options: Unpack[Options],
    ) -> None:
        rule = NadamRule(beta_1=beta_1, beta_2=beta_2, eps=eps, weight_decay=weight_decay)
        super().__init__(rule, lr, grad_clip, **options)
