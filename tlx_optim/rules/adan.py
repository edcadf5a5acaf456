"""Adan (Xie et al., 2022), and its variant with AdaBelief's second moment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import DecayRule, average, bounded, is_positive

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class AdanRule(DecayRule):
    beta_1: float = bounded(at_least=0, below=1)
    beta_2: float = bounded(at_least=0, below=1)
    beta_3: float = bounded(at_least=0, below=1)
    eps: float = bounded(at_least=0)
    max_grad_norm: float = bounded(at_least=0)
    no_prox: bool

    conventions = ("torch",)

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "mean_difference": 0.0, "mean_square": 0.0, "previous_gradient": 0.0}

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c3 = (1 - self.beta_3**t) ** 0.5
        return {
            "after_first": is_positive(t - 1),
            "mean_step": lr * c3 / (1 - self.beta_1**t),
            "difference_step": lr * c3 * self.beta_2 / (1 - self.beta_2**t),
            "eps": self.eps * c3,
        }

    def update(
        self, ops: Ops, k: Any, w: Value, g: Value, m: Value, d: Value, n: Value, previous: Value
    ) -> tuple[Value, ...]:
        difference = k.after_first * (g - previous)
        m, d = average(self.beta_1, m, g), average(self.beta_2, d, difference)
        u = self._deviation(g + self.beta_2 * difference, m)
        n = average(self.beta_3, n, u * u)
        step = (k.mean_step * m + k.difference_step * d) / (ops.sqrt(n) + k.eps)
        decay = k.lr * self.weight_decay
        w = (1 - decay) * w - step if self.no_prox else 1 / (1 + decay) * (w - step)
        return w, m, d, n, g

    def _deviation(self, lookahead: Value, mean: Value) -> Value:
        return lookahead

    def _max_grad_norm(self) -> float:
        return self.max_grad_norm


@dataclass(frozen=True, kw_only=True)
class AdanBeliefRule(AdanRule):
    def _deviation(self, lookahead: Value, mean: Value) -> Value:
        return lookahead - mean


class Adan(Optimizer):
    """Adan, equal to timm's `Adan`. `max_grad_norm` above 0 is a global-norm clip."""

    _rule_type: ClassVar[type[AdanRule]] = AdanRule

    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.98,
        beta_2: float = 0.92,
        beta_3: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        max_grad_norm: float = 0.0,
        no_prox: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = self._rule_type(
            beta_1=beta_1,
            beta_2=beta_2,
            beta_3=beta_3,
            eps=eps,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            no_prox=no_prox,
        )
        super().__init__(rule, lr, grad_clip, **options)


class AdanBelief(Adan):
    """Adan whose second moment follows the distance from the mean gradient."""

    _rule_type = AdanBeliefRule
