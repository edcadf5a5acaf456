"""Lamb (You et al., 2020)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar
from tlx_optim.ir.rule import NativeCall, ratio_or_one
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class LambRule(MomentsRule):
    trust_ratio: bool

    conventions = ("torch", "keras", "paddle", "mindspore", "optax")

    @property
    def _adapts(self) -> bool:
        return self.trust_ratio and (self.convention != "paddle" or self.weight_decay > 0)

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        c1, c2 = self.corrections(t)
        return {"correction": c2 / c1, "eps": self.eps * c2}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, m: Value, v: Value
    ) -> tuple[Value, ...]:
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


class Lamb(Optimizer):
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

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([3.0, 4.0])
        >>> opt = tlx_optim.Lamb(lr=0.1)
        >>> opt.apply_gradients([(np.array([7.0, 0.0]), w)])
        >>> w.round(3)  # The step's norm is a tenth of the weight's.
        array([2.5, 4. ])

    References:
        You et al. (2020), "Large Batch Optimization for Deep Learning: Training BERT in 76
        minutes". <https://arxiv.org/abs/1904.00962>
    """

    @lr_comes_first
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
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(LambRule, locals()), lr, grad_clip, **options)
