"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tlx_optim.clip import Clips
from tlx_optim.kernels.trace import Ops, Value
from tlx_optim.optimizer import Optimizer, Options
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import DecayRule, NativeCall, average, bounded

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class MomentsRule(DecayRule):
    """What Adam and its relatives share: moving averages of the gradient and of its square."""

    beta_1: float = bounded(at_least=0, below=1)
    beta_2: float = bounded(at_least=0, below=1)
    eps: float = bounded(at_least=0)

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "mean_square": 0.0}

    def moments(self, g: Value, m: Value, v: Value) -> tuple[Value, Value]:
        return average(self.beta_1, m, g), average(self.beta_2, v, g * g)

    def corrections(self, t: Any) -> tuple[Any, Any]:
        """The bias corrections of the mean and of the root of the mean square."""
        return 1 - self.beta_1**t, (1 - self.beta_2**t) ** 0.5


@dataclass(frozen=True, kw_only=True)
class AdamRule(MomentsRule):
    amsgrad: bool

    def slots(self) -> dict[str, float]:
        return super().slots() | ({"max_mean_square": 0.0} if self.amsgrad else {})

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c1, c2 = self.corrections(t)
        eps_before_correction = self.convention in ("keras", "mindspore")
        return {"step": lr * c2 / c1, "eps": self.eps if eps_before_correction else self.eps * c2}

    def update(
        self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value, *peak: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        squares = (v, ops.maximum(peak[0], v)) if self.amsgrad else (v,)
        return w - k.step * (m / (ops.sqrt(squares[-1]) + k.eps)), m, *squares

    def _native(self) -> NativeCall:
        return NativeCall(
            "amsgrad" if self.amsgrad else "adam",
            lambda k: {"lr": k.step, "beta_1": self.beta_1, "beta_2": self.beta_2, "eps": k.eps},
        )


@dataclass(frozen=True, kw_only=True)
class AdamWRule(AdamRule):
    @property
    def decoupled(self) -> bool:
        return True

    def corrections(self, t: Any) -> tuple[Any, Any]:
        return (1.0, 1.0) if self.convention == "mindspore" else super().corrections(t)


class Adam(Optimizer):
    """Adam, equal to `torch.optim.Adam`."""

    _rule_type: ClassVar[type[AdamRule]] = AdamRule

    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        rule = self._rule_type(
            beta_1=beta_1, beta_2=beta_2, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )
        super().__init__(rule, lr, grad_clip, **options)


class AdamW(Adam):
    """Adam with decoupled weight decay, equal to `torch.optim.AdamW`."""

    _rule_type = AdamWRule
