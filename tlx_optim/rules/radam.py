"""RAdam (Liu et al., 2020)."""

from dataclasses import dataclass
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import OptionalDecoupling
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import RuleOptimizer
from tlx_optim.scalars import maximum, where

#: Up to this length of the moving average, the variance of Adam's step has no bound.
_TOO_SHORT = 5


@dataclass(frozen=True)
class RAdamRule(OptionalDecoupling, MomentsRule):
    conventions = ("torch", "paddle", "optax")

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c1, c2 = self.corrections(t)
        limit = 2 / (1 - self.beta_2) - 1
        length = limit - 2 * t * self.beta_2**t / (1 - self.beta_2**t)
        rectifier = (_precision(length) / _precision(limit)) ** 0.5
        return {
            "plain_step": where(length > _TOO_SHORT, 0, lr / c1),
            "adaptive_step": where(length > _TOO_SHORT, lr / c1 * c2 * rectifier, 0),
            "eps": self.eps * c2,
        }

    def update(self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        eps = k.eps if self.convention == "optax" else self.eps
        return w - k.plain_step * m - k.adaptive_step * (m / (ops.sqrt(v) + eps)), m, v


def _precision(length: Any) -> Any:
    length = maximum(length, _TOO_SHORT)
    return (length - 4) * (length - 2) / length


class RAdam(RuleOptimizer, rule=RAdamRule):
    """Rectified Adam, equal to `torch.optim.RAdam`."""
