"""Adamax (Kingma and Ba, 2015)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import NativeCall, average
from tlx_optim.rules.adam import MomentsRule

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class AdamaxRule(MomentsRule):
    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "peak": 0.0}

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        return {"step": lr / self.corrections(t)[0]}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, m: Value, u: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, u = average(self.beta_1, m, g), self._peak(ops, g, u)
        return w - k.step * (m / (u + self.eps if self._eps_after_peak else u)), m, u

    @property
    def _eps_after_peak(self) -> bool:
        return self.convention in ("keras", "mindspore")

    def _peak(self, ops: Ops, g: Value, u: Value) -> Value:
        old, new = self.beta_2 * u, ops.abs(g)
        if self.convention == "torch":
            new = new + self.eps
        elif self.convention == "paddle":
            old = old + self.eps
        return ops.maximum(old, new)

    def _native(self) -> NativeCall | None:
        # The kernels disagree on where eps goes, so they get the finished peak and no eps.
        if self._eps_after_peak:
            return None
        return NativeCall(
            "adamax",
            lambda k: {"lr": k.step, "beta_1": self.beta_1},
            prepare=lambda ops, k, g, m, u: (g, m, self._peak(ops, g, u)),
        )


class Adamax(Optimizer):
    """Adamax, equal to `torch.optim.Adamax`."""

    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        **options: Unpack[Options],
    ) -> None:
        rule = AdamaxRule(beta_1=beta_1, beta_2=beta_2, eps=eps, weight_decay=weight_decay)
        super().__init__(rule, lr, grad_clip, **options)
