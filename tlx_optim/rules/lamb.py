"""Lamb (You et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import ratio_or_one
from tlx_optim.rules.adam import MomentsRule

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class LambRule(MomentsRule):
    trust_ratio: bool

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c1, c2 = self.corrections(t)
        return {"correction": c2 / c1, "eps": self.eps * c2}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value) -> tuple[Value, ...]:
        m, v = self.moments(g, m, v)
        u = k.correction * (m / (ops.sqrt(v) + k.eps))
        # Lamb's decay joins the update where other rules' joins the gradient.
        w, u = self.decay(k, w, u)
        if not self.trust_ratio or (self.convention == "paddle" and not self.weight_decay):
            return w - k.lr * u, m, v
        w_norm, u_norm = ops.norm(w), ops.norm(u)
        return w - k.lr * ratio_or_one(ops, w_norm / u_norm, w_norm, u_norm) * u, m, v


class Lamb(Optimizer):
    """Lamb, equal to `optax.lamb`."""

    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        trust_ratio: bool = True,
        **options: Unpack[Options],
    ) -> None:
        rule = LambRule(
            beta_1=beta_1,
            beta_2=beta_2,
            eps=eps,
            weight_decay=weight_decay,
            trust_ratio=trust_ratio,
        )
        super().__init__(rule, lr, grad_clip, **options)
