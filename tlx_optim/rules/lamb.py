"""Lamb (You et al., 2020)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import NativeCall, bounded, ratio_or_one
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import RuleOptimizer


@dataclass(frozen=True)
class LambRule(MomentsRule):
    eps: float = bounded(1e-6, at_least=0)
    _: KW_ONLY
    trust_ratio: bool = True

    @property
    def _adapts(self) -> bool:
        return self.trust_ratio and (self.convention != "paddle" or bool(self.weight_decay))

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c1, c2 = self.corrections(t)
        return {"correction": c2 / c1, "eps": self.eps * c2}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value) -> tuple[Value, ...]:
        m, v = self.moments(g, m, v)
        u = k.correction * (m / (ops.sqrt(v) + k.eps))
        # Lamb's decay joins the update where other rules' joins the gradient.
        w, u = self.decay(k, w, u)
        if not self._adapts:
            return w - k.lr * u, m, v
        w_norm, u_norm = ops.norm(w), ops.norm(u)
        return w - k.lr * ratio_or_one(ops, w_norm / u_norm, w_norm, u_norm) * u, m, v

    def _native(self) -> NativeCall | None:
        betas = {"beta_1": self.beta_1, "beta_2": self.beta_2}
        call = NativeCall(
            "lamb", lambda k: {"lr": k.lr, "eps": k.eps, "correction": k.correction, **betas}
        )
        return call if self._adapts else None


class Lamb(RuleOptimizer, rule=LambRule):
    """`Adam` whose step has, for each weight, a norm in proportion to the weight's.

    Equal to `optax.lamb`, and to timm's `Lamb(always_adapt=True, max_grad_norm=None)`.

    ```text
    m = β1·m + (1 − β1)·g           c1 = 1 − β1ᵗ
    v = β2·v + (1 − β2)·g²          c2 = 1 − β2ᵗ
    u = (m/c1) / (√(v/c2) + eps) + λ·w
    r = ‖w‖/‖u‖                     1 where either norm is 0
    w −= lr·r·u
    ```

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of the mean of their squares.
        eps: Added to the root in the denominator.
        weight_decay: λ. It joins the update, before the trust ratio r is taken.
        trust_ratio: With False, r = 1, as is usual in a group of biases and norms.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    References:
        You et al. (2020), "Large Batch Optimization for Deep Learning: Training BERT in 76
        minutes". <https://arxiv.org/abs/1904.00962>
    """
