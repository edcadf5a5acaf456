"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import DecayRule, NativeCall, bounded

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class AdagradRule(DecayRule):
    initial_accumulator_value: float = bounded(at_least=0)
    eps: float = bounded(at_least=0)

    @property
    def _eps_in_root(self) -> bool:
        return self.convention in ("keras", "mindspore")

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, total: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        total = total + g * g
        root = ops.sqrt(total + self.eps) if self._eps_in_root else ops.sqrt(total) + self.eps
        return w - k.lr * (g / root), total

    def _native(self) -> NativeCall | None:
        if self._eps_in_root:
            return None
        return NativeCall("adagrad", lambda k: {"lr": k.lr, "eps": self.eps})


class Adagrad(Optimizer):
    """Adagrad, equal to `torch.optim.Adagrad`."""

    def __init__(
        self,
        lr: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        **options: Unpack[Options],
    ) -> None:
        rule = AdagradRule(
            initial_accumulator_value=initial_accumulator_value, eps=eps, weight_decay=weight_decay
        )
        super().__init__(rule, lr, grad_clip, **options)
