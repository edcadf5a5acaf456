"""Adamax (Kingma and Ba, 2015)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar
from tlx_optim.ir.rule import NativeCall, average
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class AdamaxRule(MomentsRule):
    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "peak": 0.0}

    @property
    def decoupled(self) -> bool:
        return self.convention == "optax" or super().decoupled

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        return {"step": lr if self.convention == "mlx" else lr / self.corrections(t)[0]}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, m: Value, u: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, u = average(self.beta_1, m, g), self._peak(ops, g, u)
        return w - k.step * (m / (u + self.eps if self._eps_after_peak else u)), m, u

    @property
    def _eps_after_peak(self) -> bool:
        return self.convention in ("keras", "mindspore", "mlx")

    def _peak(self, ops: Ops, g: Value, u: Value) -> Value:
        old, new = self.beta_2 * u, ops.abs(g)
        if self.convention in ("torch", "optax"):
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
    """`Adam` with a decaying maximum in place of the root mean square.

    Equal to `torch.optim.Adamax`, which has another default `lr`.

    ```text
    g += λ·w
    m = β1·m + (1 − β1)·g           c1 = 1 − β1ᵗ
    u = max(β2·u, |g| + eps)
    w −= lr·(m/c1) / u
    ```

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of their peak.
        eps: Added to each gradient's size, so that u is never 0.
        weight_decay: λ, an L2 penalty that joins the gradient.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Adamax(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.9, 2.1])

    References:
        Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".
        <https://arxiv.org/abs/1412.6980>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(AdamaxRule, locals()), lr, grad_clip, **options)
