"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import (
    DecayRule,
    DecoupledRule,
    NativeCall,
    OptionalDecoupling,
    average,
    bounded,
)
from tlx_optim.rules.base import RuleOptimizer


@dataclass(frozen=True)
class MomentsRule(DecayRule):
    """What Adam and its relatives share: moving averages of the gradient and of its square."""

    beta_1: float = bounded(0.9, at_least=0, below=1)
    beta_2: float = bounded(0.999, at_least=0, below=1)
    eps: float = bounded(1e-8, at_least=0)

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "mean_square": 0.0}

    def moments(self, g: Value, m: Value, v: Value) -> tuple[Value, Value]:
        return average(self.beta_1, m, g), average(self.beta_2, v, g * g)

    def corrections(self, t: Any) -> tuple[Any, Any]:
        """The bias corrections of the mean and of the root of the mean square."""
        return 1 - self.beta_1**t, (1 - self.beta_2**t) ** 0.5


@dataclass(frozen=True)
class _AdamRule(MomentsRule):
    _: KW_ONLY
    amsgrad: bool = False
    bias_correction: bool = True

    def corrections(self, t: Any) -> tuple[Any, Any]:
        return super().corrections(t) if self.bias_correction else (1.0, 1.0)

    def slots(self) -> dict[str, float]:
        return super().slots() | ({"max_mean_square": 0.0} if self.amsgrad else {})

    @property
    def _corrects_the_peak(self) -> bool:
        return self.amsgrad and self.convention == "optax"

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c1, c2 = self.corrections(t)
        if self._corrects_the_peak:
            return {"step": lr / c1, "eps": self.eps, "correction": 1 / (c2 * c2)}
        eps_before_correction = self.convention in ("keras", "mindspore")
        return {"step": lr * c2 / c1, "eps": self.eps if eps_before_correction else self.eps * c2}

    def update(
        self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value, *peak: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        latest = k.correction * v if self._corrects_the_peak else v
        squares = (v, ops.maximum(peak[0], latest)) if self.amsgrad else (v,)
        return w - k.step * (m / (ops.sqrt(squares[-1]) + k.eps)), m, *squares

    def _native(self) -> NativeCall | None:
        if self._corrects_the_peak:
            return None
        return NativeCall(
            "amsgrad" if self.amsgrad else "adam",
            lambda k: {"lr": k.step, "beta_1": self.beta_1, "beta_2": self.beta_2, "eps": k.eps},
        )


@dataclass(frozen=True)
class AdamRule(OptionalDecoupling, _AdamRule):
    pass


@dataclass(frozen=True)
class AdamWRule(DecoupledRule, _AdamRule):
    def corrections(self, t: Any) -> tuple[Any, Any]:
        return (1.0, 1.0) if self.convention == "mindspore" else super().corrections(t)


class Adam(RuleOptimizer, rule=AdamRule):
    """Adam, equal to `torch.optim.Adam`."""


class AdamW(Adam, rule=AdamWRule):
    """Adam with decoupled weight decay, equal to `torch.optim.AdamW`."""
