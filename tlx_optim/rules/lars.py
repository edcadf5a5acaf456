"""LARS (You, Gitman and Ginsburg, 2017)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.ir.rule import DecayRule, bounded, ratio_or_one
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class LARSRule(DecayRule):
    momentum: float = bounded(at_least=0)
    trust_coefficient: float = bounded(above=0)
    eps: float = bounded(at_least=0)
    nesterov: bool
    trust_ratio: bool

    conventions = ("torch", "optax")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum above 0")

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, buffer: Value
    ) -> tuple[Value, ...]:
        _, step = self.decay(k, w, g)
        # optax takes the norm after the decay, and puts the learning rate inside the buffer.
        like_optax = self.convention == "optax"
        if self.trust_ratio:
            w_norm, g_norm = ops.norm(w), ops.norm(step if like_optax else g)
            size = g_norm if like_optax else g_norm + self.weight_decay * w_norm
            ratio = self.trust_coefficient * w_norm / (size + self.eps)
            step = ratio_or_one(ops, ratio, w_norm, g_norm) * step
        step = k.lr * step if like_optax else step
        buffer = self.momentum * buffer + step
        direction = step + self.momentum * buffer if self.nesterov else buffer
        return w - (direction if like_optax else k.lr * direction), buffer


class LARS(Optimizer):
    """Momentum on gradients that are scaled to the norm of their weight.

    Equal to timm's `Lars(always_adapt=True)`, which has other defaults.

    ```text
    r = η·‖w‖ / (‖g‖ + λ·‖w‖ + eps)     1 where ‖w‖ or ‖g‖ is 0
    s = r·(g + λ·w)
    b = μ·b + s
    w −= lr·b                           nesterov: w −= lr·(s + μ·b)
    ```

    Args:
        momentum: μ.
        trust_coefficient: η, the norm of a scaled gradient as a share of its weight's.
        eps: Added to the denominator of the trust ratio r.
        weight_decay: λ, an L2 penalty that joins the gradient.
        nesterov: Whether to use Nesterov momentum. Needs momentum.
        trust_ratio: With False, r = 1, as is usual in a group of biases and norms.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([3.0, 4.0])
        >>> opt = tlx_optim.LARS(lr=1.0, trust_coefficient=0.1)
        >>> opt.apply_gradients([(np.array([7.0, 0.0]), w)])
        >>> w.round(3)  # The step's norm is a tenth of the weight's.
        array([2.5, 4. ])

    References:
        You et al. (2017), "Large Batch Training of Convolutional Networks".
        <https://arxiv.org/abs/1708.03888>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        nesterov: bool = False,
        trust_ratio: bool = True,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(LARSRule, locals()), lr, grad_clip, **options)
