"""LARS (You, Gitman and Ginsburg, 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import DecayRule, bounded, ratio_or_one

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class LARSRule(DecayRule):
    momentum: float = bounded(at_least=0)
    trust_coefficient: float = bounded(above=0)
    eps: float = bounded(at_least=0)
    nesterov: bool
    trust_ratio: bool

    conventions = ("torch",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum above 0")

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, buffer: Value) -> tuple[Value, ...]:
        _, step = self.decay(k, w, g)
        if self.trust_ratio:
            w_norm, g_norm = ops.norm(w), ops.norm(g)
            ratio = (
                self.trust_coefficient * w_norm / (g_norm + self.weight_decay * w_norm + self.eps)
            )
            step = ratio_or_one(ops, ratio, w_norm, g_norm) * step
        buffer = self.momentum * buffer + step
        return w - k.lr * (step + self.momentum * buffer if self.nesterov else buffer), buffer


class LARS(Optimizer):
    """LARS, equal to timm's `Lars(always_adapt=True)`."""

    def __init__(
        self,
        lr: LearningRate = 0.001,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        nesterov: bool = False,
        trust_ratio: bool = True,
        **options: Unpack[Options],
    ) -> None:
        rule = LARSRule(
            momentum=momentum,
            trust_coefficient=trust_coefficient,
            eps=eps,
            weight_decay=weight_decay,
            nesterov=nesterov,
            trust_ratio=trust_ratio,
        )
        super().__init__(rule, lr, grad_clip, **options)
