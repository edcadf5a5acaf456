"""Lion (Chen et al., 2023)."""

from dataclasses import dataclass
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import DecoupledRule, average, bounded
from tlx_optim.rules.base import RuleOptimizer


@dataclass(frozen=True)
class LionRule(DecoupledRule):
    beta_1: float = bounded(0.9, at_least=0, at_most=1)
    beta_2: float = bounded(0.99, at_least=0, at_most=1)

    conventions = ("torch", "keras", "optax")

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, m: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        return w - k.lr * ops.sign(average(self.beta_1, m, g)), average(self.beta_2, m, g)


class Lion(RuleOptimizer, rule=LionRule, lr=0.0001):
    """Lion, equal to timm's `Lion`: each value moves by lr, against the sign of its momentum."""
