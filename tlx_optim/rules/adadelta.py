"""Adadelta (Zeiler, 2012)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import DecayRule, NativeCall, average, bounded

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class AdadeltaRule(DecayRule):
    rho: float = bounded(at_least=0, at_most=1)
    eps: float = bounded(at_least=0)

    def slots(self) -> dict[str, float]:
        return {"mean_square": 0.0, "mean_square_delta": 0.0}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, v: Value, u: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        v = average(self.rho, v, g * g)
        delta = ops.sqrt((u + self.eps) / (v + self.eps)) * g
        return w - k.lr * delta, v, average(self.rho, u, delta * delta)

    def _native(self) -> NativeCall:
        return NativeCall("adadelta", lambda k: {"lr": k.lr, "rho": self.rho, "eps": self.eps})


class Adadelta(Optimizer):
    """Adadelta, equal to `torch.optim.Adadelta`."""

    def __init__(
        self,
        lr: LearningRate = 0.001,
        rho: float = 0.95,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        **options: Unpack[Options],
    ) -> None:
        rule = AdadeltaRule(rho=rho, eps=eps, weight_decay=weight_decay)
        super().__init__(rule, lr, grad_clip, **options)
