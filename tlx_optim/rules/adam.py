"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar, one_minus_power
from tlx_optim.ir.rule import (
    DecayRule,
    DecoupledRule,
    NativeCall,
    OptionalDecoupling,
    average,
    bounded,
)
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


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

    def corrections(self, t: Scalar) -> tuple[Scalar, Scalar]:
        """The bias corrections of the mean and of the root of the mean square."""
        return one_minus_power(self.beta_1, t), one_minus_power(self.beta_2, t) ** 0.5


@dataclass(frozen=True, kw_only=True)
class _AdamRule(MomentsRule):
    amsgrad: bool
    bias_correction: bool

    def corrections(self, t: Scalar) -> tuple[Scalar, Scalar]:
        return super().corrections(t) if self.bias_correction else (1.0, 1.0)

    def slots(self) -> dict[str, float]:
        return super().slots() | ({"max_mean_square": 0.0} if self.amsgrad else {})

    @property
    def _corrects_the_peak(self) -> bool:
        return self.amsgrad and self.convention == "optax"

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        c1, c2 = self.corrections(t)
        if self._corrects_the_peak:
            return {"step": lr / c1, "eps": self.eps, "correction": 1 / (c2 * c2)}
        eps_before_correction = self.convention in ("keras", "mindspore")
        return {"step": lr * c2 / c1, "eps": self.eps if eps_before_correction else self.eps * c2}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, m: Value, v: Value, *peak: Value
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


@dataclass(frozen=True, kw_only=True)
class AdamRule(OptionalDecoupling, _AdamRule):
    pass


@dataclass(frozen=True, kw_only=True)
class AdamWRule(DecoupledRule, _AdamRule):
    def corrections(self, t: Scalar) -> tuple[Scalar, Scalar]:
        return (1.0, 1.0) if self.convention == "mindspore" else super().corrections(t)


def _corrects(bias_correction: bool | None, options: Options) -> bool:
    return options.get("convention") != "mlx" if bias_correction is None else bias_correction


class Adam(Optimizer):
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
        bias_correction: With False, c1 = c2 = 1. None is True, but False for `convention="mlx"`.
        decoupled_weight_decay: Whether to decay as `AdamW` does: w *= 1 − lr·λ.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Adam(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)  # The first step is lr, whatever the gradient's size.
        array([0.9, 2.1])

    References:
        - Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".
          <https://arxiv.org/abs/1412.6980>
        - For `amsgrad`: Reddi et al. (2018), "On the Convergence of Adam and Beyond".
          <https://openreview.net/forum?id=ryQu7f-RZ>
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
        amsgrad: bool = False,
        bias_correction: bool | None = None,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        bias_correction = _corrects(bias_correction, options)
        super().__init__(rule_from(AdamRule, locals()), lr, grad_clip, **options)


class AdamW(Adam):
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
        bias_correction: With False, c1 = c2 = 1. None is True, but False for `convention="mlx"`.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.AdamW(lr=0.1, weight_decay=0.5)
        >>> opt.apply_gradients([(np.array([0.0, 0.0]), w)])
        >>> w.round(3)  # With no gradient, only the decay acts.
        array([0.95, 1.9 ])

    References:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
        <https://arxiv.org/abs/1711.05101>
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
        amsgrad: bool = False,
        bias_correction: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        bias_correction = _corrects(bias_correction, options)
        Optimizer.__init__(self, rule_from(AdamWRule, locals()), lr, grad_clip, **options)
