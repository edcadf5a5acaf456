"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar
from tlx_optim.ir.rule import DecayRule, NativeCall, bounded
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class AdagradRule(DecayRule):
    initial_accumulator_value: float = bounded(at_least=0)
    eps: float = bounded(at_least=0)
    lr_decay: float = bounded(at_least=0)

    @property
    def _eps_in_root(self) -> bool:
        return self.convention in ("keras", "mindspore", "optax")

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        return {"step": lr / (1 + (t - 1) * self.lr_decay) if self.lr_decay else lr}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, total: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        total = total + g * g
        root = ops.sqrt(total + self.eps) if self._eps_in_root else ops.sqrt(total) + self.eps
        return w - k.step * (g / root), total

    def _native(self) -> NativeCall | None:
        if self._eps_in_root:
            return None
        return NativeCall("adagrad", lambda k: {"lr": k.step, "eps": self.eps})


class Adagrad(Optimizer):
    """Divides each step by the root of the sum of all squared gradients so far.

    Equal to `torch.optim.Adagrad`, which has other defaults.

    ```text
    g += λ·w
    a += g²
    w −= lr/(1 + (t − 1)·lr_decay) · g / (√a + eps)
    ```

    Args:
        initial_accumulator_value: The first value of a.
        eps: Added to the root in the denominator.
        weight_decay: λ, an L2 penalty that joins the gradient.
        lr_decay: The rate of an inverse-time decay of `lr`.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Adagrad(lr=0.1, initial_accumulator_value=0)
        >>> for _ in range(2):
        ...     opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)  # Steps of lr, then lr/√2.
        array([0.829, 2.171])

    References:
        Duchi et al. (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization". <https://jmlr.org/papers/v12/duchi11a.html>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        lr_decay: float = 0.0,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(AdagradRule, locals()), lr, grad_clip, **options)
