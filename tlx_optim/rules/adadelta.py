"""Adadelta (Zeiler, 2012)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.ir.rule import DecayRule, NativeCall, average, bounded
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class AdadeltaRule(DecayRule):
    rho: float = bounded(at_least=0, at_most=1)
    eps: float = bounded(at_least=0)

    def slots(self) -> dict[str, float]:
        return {"mean_square": 0.0, "mean_square_delta": 0.0}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, v: Value, u: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        v = average(self.rho, v, g * g)
        delta = ops.sqrt((u + self.eps) / (v + self.eps)) * g
        return w - k.lr * delta, v, average(self.rho, u, delta * delta)

    def _native(self) -> NativeCall:
        return NativeCall("adadelta", lambda k: {"lr": k.lr, "rho": self.rho, "eps": self.eps})


class Adadelta(Optimizer):
    """Scales each gradient by the ratio of recent steps to recent gradients.

    Equal to `torch.optim.Adadelta`, which has other defaults, such as `lr=1`.

    ```text
    g += λ·w
    v = ρ·v + (1 − ρ)·g²
    Δ = g·√((u + eps) / (v + eps))
    u = ρ·u + (1 − ρ)·Δ²
    w −= lr·Δ
    ```

    Args:
        rho: ρ, the decay of both mean squares.
        eps: Added to both under the root. It sets the size of the first steps.
        weight_decay: λ, an L2 penalty that joins the gradient.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Adadelta(lr=1.0, eps=1e-4)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.955, 2.045])

    References:
        Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".
        <https://arxiv.org/abs/1212.5701>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        rho: float = 0.95,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(AdadeltaRule, locals()), lr, grad_clip, **options)
