"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024)."""

import math
from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Numbers, Unpack
from tlx_optim.common.scalars import Scalar, exp, minimum
from tlx_optim.ir.rule import DecoupledRule, bounded, lerp
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class AdEMAMixRule(DecoupledRule, MomentsRule):
    beta_3: float = bounded(at_least=0, below=1)
    alpha: float = bounded(at_least=0)
    eps_root: float = bounded(at_least=0)
    warmup_steps: int = bounded(at_least=0)

    conventions = ("torch", "optax")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps and not (self.beta_1 and self.beta_3):
            raise ValueError(
                "warmup_steps needs beta_1 and beta_3 above 0: it takes their logarithms"
            )

    def slots(self) -> dict[str, float]:
        return super().slots() | {"slow_mean": 0.0}

    def exact_slots(self) -> tuple[str, ...]:
        return ("slow_mean",)  # A step changes it by far less than a small dtype can hold.

    def scalars(self, t: Scalar, lr: Scalar) -> Numbers:
        c1, c2 = self.corrections(t)
        alpha: Scalar = self.alpha
        beta_3: Scalar = self.beta_3
        if self.warmup_steps:
            share = minimum(t / self.warmup_steps, 1)
            start, end = math.log(self.beta_1), math.log(self.beta_3)
            alpha, beta_3 = share * alpha, exp(start * end / ((1 - share) * end + share * start))
        return {"fast": 1 / c1, "slow": alpha, "slow_share": 1 - beta_3, "square": 1 / (c2 * c2)}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, m: Value, v: Value, slow: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        m, v = self.moments(g, m, v)
        slow = lerp(slow, g, k.slow_share)
        root = ops.sqrt(k.square * v + self.eps_root) + self.eps
        return w - k.lr * ((k.fast * m + k.slow * slow) / root), m, v, slow


class AdEMAMix(Optimizer):
    """`AdamW` with a second, much slower mean of the gradients. Equal to `optax.contrib.ademamix`.

    ```text
    w *= 1 − lr·λ
    m = β1·m + (1 − β1)·g           c1 = 1 − β1ᵗ
    v = β2·v + (1 − β2)·g²          c2 = 1 − β2ᵗ
    s = β3·s + (1 − β3)·g
    w −= lr·(m/c1 + α·s) / (√(v/c2 + eps_root) + eps)
    ```

    Args:
        beta_1: β1, the decay of the fast mean of the gradients.
        beta_2: β2, the decay of the mean of their squares.
        beta_3: β3, the decay of the slow mean.
        alpha: α, the weight of the slow mean.
        eps: Added to the root in the denominator.
        weight_decay: λ, decoupled from the gradient.
        eps_root: Added under that root.
        warmup_steps: The steps over which α rises from 0, and β3 from β1 with a half-life that
            grows linearly, as in the paper. With 0 both are constant.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.AdEMAMix(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.9, 2.1])

    References:
        Pagliardini, Ablin and Grangier (2024), "The AdEMAMix Optimizer: Better, Faster, Older".
        <https://arxiv.org/abs/2409.03137>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        beta_3: float = 0.9999,
        alpha: float = 5.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        eps_root: float = 0.0,
        warmup_steps: int = 0,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(AdEMAMixRule, locals()), lr, grad_clip, **options)
