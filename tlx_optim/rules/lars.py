"""LARS (You, Gitman and Ginsburg, 2017)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import DecayRule, bounded, ratio_or_one
from tlx_optim.rules.base import RuleOptimizer


@dataclass(frozen=True)
class LARSRule(DecayRule):
    momentum: float = bounded(0.9, at_least=0)
    trust_coefficient: float = bounded(0.001, above=0)
    eps: float = bounded(1e-8, at_least=0)
    _: KW_ONLY
    nesterov: bool = False
    trust_ratio: bool = True

    conventions = ("torch", "optax")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs momentum above 0")

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, buffer: Value) -> tuple[Value, ...]:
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


class LARS(RuleOptimizer, rule=LARSRule):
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

    References:
        You et al. (2017), "Large Batch Training of Convolutional Networks".
        <https://arxiv.org/abs/1708.03888>
    """
