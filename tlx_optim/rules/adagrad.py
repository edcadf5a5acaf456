"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import DecayRule, NativeCall, bounded
from tlx_optim.rules.base import RuleOptimizer


@dataclass(frozen=True)
class AdagradRule(DecayRule):
    initial_accumulator_value: float = bounded(0.1, at_least=0)
    eps: float = bounded(1e-10, at_least=0)
    _: KW_ONLY
    lr_decay: float = bounded(0.0, at_least=0)

    @property
    def _eps_in_root(self) -> bool:
        return self.convention in ("keras", "mindspore", "optax")

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        return {"step": lr / (1 + (t - 1) * self.lr_decay) if self.lr_decay else lr}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, total: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        total = total + g * g
        root = ops.sqrt(total + self.eps) if self._eps_in_root else ops.sqrt(total) + self.eps
        return w - k.step * (g / root), total

    def _native(self) -> NativeCall | None:
        if self._eps_in_root:
            return None
        return NativeCall("adagrad", lambda k: {"lr": k.step, "eps": self.eps})


class Adagrad(RuleOptimizer, rule=AdagradRule):
    """Divides each step by the root of the sum of all squared gradients so far.

    Equal to `torch.optim.Adagrad`, which has other defaults.

    ```text
    g += λ·w
    a += g²
    w −= lr/(1 + (t − 1)·lr_decay) · g / (√a + eps)
    ```

    Args:
        initial_accumulator_value: The first value of a.
        eps: Added to the root in the denominator.
        weight_decay: λ, an L2 penalty that joins the gradient.
        lr_decay: The rate of an inverse-time decay of `lr`.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    References:
        Duchi et al. (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization". <https://jmlr.org/papers/v12/duchi11a.html>
    """
