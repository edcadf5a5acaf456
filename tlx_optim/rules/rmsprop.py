"""RMSprop (Tieleman and Hinton, 2012; centered: Graves, 2013)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.ir.rule import DecayRule, NativeCall, average, bounded
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate

_LIKE_TORCH = ("torch", "mlx")


@dataclass(frozen=True, kw_only=True)
class RMSpropRule(DecayRule):
    rho: float = bounded(at_least=0, at_most=1)
    momentum: float = bounded(at_least=0)
    eps: float = bounded(at_least=0)
    centered: bool

    def slots(self) -> dict[str, float]:
        slots = {"mean_square": 1.0 if self.convention == "mindspore" else 0.0}
        if self.centered:
            slots["mean"] = 0.0
        if self.momentum:
            slots["momentum"] = 0.0
        return slots

    def exact_slots(self) -> tuple[str, ...]:
        # The variance is their difference, which rounding could take to 0.
        return ("mean_square", "mean") if self.centered else ()

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, *slots: Value
    ) -> tuple[Value, ...]:
        # All but torch and MLX put eps inside the root, and the learning rate inside the buffer.
        like_torch = self.convention in _LIKE_TORCH
        w, g = self.decay(k, w, g)
        spread = average(self.rho, slots[0], g * g)
        kept = [spread]
        if self.centered:
            mean = average(self.rho, slots[1], g)
            kept.append(mean)
            # Rounding can take the variance of a steady gradient below 0.
            spread = ops.maximum(spread - mean * mean, 0)
        step = g / (ops.sqrt(spread) + self.eps if like_torch else ops.sqrt(spread + self.eps))
        if not self.momentum:
            return w - k.lr * step, *kept
        buffer = self.momentum * slots[-1] + (step if like_torch else k.lr * step)
        return w - (k.lr * buffer if like_torch else buffer), *kept, buffer

    def _native(self) -> NativeCall | None:
        if self.centered or self.momentum or self.convention not in _LIKE_TORCH:
            return None
        return NativeCall(
            "adam",
            lambda k: {"lr": k.lr, "beta_1": 0.0, "beta_2": self.rho, "eps": self.eps},
            scratch_slot=True,
        )


class RMSprop(Optimizer):
    """Divides each gradient by the root of its moving mean square.

    Equal to `torch.optim.RMSprop` with `alpha=rho`, which has another default `lr`.

    ```text
    g += λ·w
    v = ρ·v + (1 − ρ)·g²
    m = ρ·m + (1 − ρ)·g             only if centered
    b = μ·b + g / (√v + eps)        centered: max(v − m², 0) stands under the root
    w −= lr·b
    ```

    Args:
        rho: ρ, the decay of the moving averages.
        momentum: μ. At 0 no buffer is kept.
        eps: Added to the root in the denominator.
        centered: Whether to divide by the standard deviation instead.
        weight_decay: λ, an L2 penalty that joins the gradient.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.RMSprop(lr=0.01, rho=0.99)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.9, 2.1])

    References:
        - Tieleman and Hinton (2012), "Neural Networks for Machine Learning", lecture 6.
          <https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf>
        - For `centered`: Graves (2013), "Generating Sequences With Recurrent Neural Networks".
          <https://arxiv.org/abs/1308.0850>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        rho: float = 0.99,
        momentum: float = 0.0,
        eps: float = 1e-8,
        centered: bool = False,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(RMSpropRule, locals()), lr, grad_clip, **options)
