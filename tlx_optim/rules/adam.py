"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tlx_optim.common.scalars import one_minus_power
from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import (
    DecayRule,
    DecoupledRule,
    NativeCall,
    OptionalDecoupling,
    average,
    bounded,
)
from tlx_optim.rules.base import RuleOptimizer


@dataclass(frozen=True)
class MomentsRule(DecayRule):
    """What Adam and its relatives share: moving averages of the gradient and of its square."""

    beta_1: float = bounded(0.9, at_least=0, below=1)
    beta_2: float = bounded(0.999, at_least=0, below=1)
    eps: float = bounded(1e-8, at_least=0)

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "mean_square": 0.0}

    def moments(self, g: Value, m: Value, v: Value) -> tuple[Value, Value]:
        return average(self.beta_1, m, g), average(self.beta_2, v, g * g)

    def corrections(self, t: Any) -> tuple[Any, Any]:
        """The bias corrections of the mean and of the root of the mean square."""
        return one_minus_power(self.beta_1, t), one_minus_power(self.beta_2, t) ** 0.5


@dataclass(frozen=True)
class _AdamRule(MomentsRule):
    _: KW_ONLY
    amsgrad: bool = False
    bias_correction: bool = True

    def corrections(self, t: Any) -> tuple[Any, Any]:
        return super().corrections(t) if self.bias_correction else (1.0, 1.0)

    def slots(self) -> dict[str, float]:
        return super().slots() | ({"max_mean_square": 0.0} if self.amsgrad else {})

    @property
    def _corrects_the_peak(self) -> bool:
        return self.amsgrad and self.convention == "optax"

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        c1, c2 = self.corrections(t)
        if self._corrects_the_peak:
            return {"step": lr / c1, "eps": self.eps, "correction": 1 / (c2 * c2)}
        eps_before_correction = self.convention in ("keras", "mindspore")
        return {"step": lr * c2 / c1, "eps": self.eps if eps_before_correction else self.eps * c2}

    def update(
        self, ops: Ops, k: Any, w: Value, g: Value, m: Value, v: Value, *peak: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        latest = k.correction * v if self._corrects_the_peak else v
        squares = (v, ops.maximum(peak[0], latest)) if self.amsgrad else (v,)
        return w - k.step * (m / (ops.sqrt(squares[-1]) + k.eps)), m, *squares

    def _native(self) -> NativeCall | None:
        if self._corrects_the_peak:
            return None
        return NativeCall(
            "amsgrad" if self.amsgrad else "adam",
            lambda k: {"lr": k.step, "beta_1": self.beta_1, "beta_2": self.beta_2, "eps": k.eps},
        )


@dataclass(frozen=True)
class AdamRule(OptionalDecoupling, _AdamRule):
    pass


@dataclass(frozen=True)
class AdamWRule(DecoupledRule, _AdamRule):
    def corrections(self, t: Any) -> tuple[Any, Any]:
        return (1.0, 1.0) if self.convention == "mindspore" else super().corrections(t)


class Adam(RuleOptimizer, rule=AdamRule):
    """Steps by the mean gradient over the root of its mean square. Equal to `torch.optim.Adam`.

    ```text
    g += λ·w
    m = β1·m + (1 − β1)·g           c1 = 1 − β1ᵗ
    v = β2·v + (1 − β2)·g²          c2 = 1 − β2ᵗ
    w −= lr·(m/c1) / (√(v/c2) + eps)
    ```

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of the mean of their squares.
        eps: Added to the root in the denominator.
        weight_decay: λ, an L2 penalty that joins the gradient.
        amsgrad: Whether the largest v so far stands under the root. It takes a third slot.
        bias_correction: With False, c1 = c2 = 1.
        decoupled_weight_decay: Whether to decay as `AdamW` does: w *= 1 − lr·λ.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    References:
        - Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".
          <https://arxiv.org/abs/1412.6980>
        - For `amsgrad`: Reddi et al. (2018), "On the Convergence of Adam and Beyond".
          <https://openreview.net/forum?id=ryQu7f-RZ>
    """


class AdamW(Adam, rule=AdamWRule):
    """`Adam` with decoupled weight decay.

    Equal to `torch.optim.AdamW`, but `weight_decay` is 0 by default, where torch's is 0.01.

    ```text
    w *= 1 − lr·λ
    m = β1·m + (1 − β1)·g           c1 = 1 − β1ᵗ
    v = β2·v + (1 − β2)·g²          c2 = 1 − β2ᵗ
    w −= lr·(m/c1) / (√(v/c2) + eps)
    ```

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of the mean of their squares.
        eps: Added to the root in the denominator.
        weight_decay: λ, decoupled from the gradient.
        amsgrad: Whether the largest v so far stands under the root. It takes a third slot.
        bias_correction: With False, c1 = c2 = 1.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    References:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
        <https://arxiv.org/abs/1711.05101>
    """
