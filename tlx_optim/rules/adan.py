"""Adan (Xie et al., 2022), and its variant with AdaBelief's second moment."""

from dataclasses import dataclass
from typing import ClassVar

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar, one_minus_power
from tlx_optim.ir.rule import DecayRule, average, bounded, is_positive
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class AdanRule(DecayRule):
    beta_1: float = bounded(at_least=0, below=1)
    beta_2: float = bounded(at_least=0, below=1)
    beta_3: float = bounded(at_least=0, below=1)
    eps: float = bounded(at_least=0)
    max_grad_norm: float = bounded(at_least=0, finite=False)
    no_prox: bool

    conventions: ClassVar[tuple[str, ...]] = ("torch", "optax")

    @property
    def _lookahead(self) -> float:
        """The weight of the difference of two gradients."""
        return 1 - self.beta_2 if self.convention == "optax" else self.beta_2

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "mean_difference": 0.0, "mean_square": 0.0, "previous_gradient": 0.0}

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        c3 = one_minus_power(self.beta_3, t) ** 0.5
        return {
            "after_first": is_positive(t - 1),
            "mean_step": lr * c3 / one_minus_power(self.beta_1, t),
            "difference_step": lr * c3 * self._lookahead / one_minus_power(self.beta_2, t),
            "eps": self.eps * c3,
            "eps_in_root": self.eps * c3 * c3,
        }

    def update(
        self,
        ops: Ops,
        k: StepScalars,
        w: Value,
        g: Value,
        m: Value,
        d: Value,
        n: Value,
        previous: Value,
    ) -> tuple[Value, ...]:
        difference = k.after_first * (g - previous)
        m, d = average(self.beta_1, m, g), average(self.beta_2, d, difference)
        u = self._deviation(g + self._lookahead * difference, m)
        n = average(self.beta_3, n, u * u)
        like_optax, decay = self.convention == "optax", k.lr * self.weight_decay
        root = ops.sqrt(n + k.eps_in_root if like_optax else n)
        step = (k.mean_step * m + k.difference_step * d) / (root + k.eps)
        w = (1 - decay) * w - step if self.no_prox or like_optax else 1 / (1 + decay) * (w - step)
        return w, m, d, n, g

    def _deviation(self, lookahead: Value, mean: Value) -> Value:
        return lookahead

    def _max_grad_norm(self) -> float:
        return self.max_grad_norm


@dataclass(frozen=True, kw_only=True)
class AdanBeliefRule(AdanRule):
    conventions = ("torch",)

    def _deviation(self, lookahead: Value, mean: Value) -> Value:
        return lookahead - mean


class Adan(Optimizer):
    """Adaptive Nesterov momentum, from the differences of gradients. Equal to timm's `Adan`.

    ```text
    Δ = g − g_prev                  0 at t = 1
    u = g + β2·Δ
    m = β1·m + (1 − β1)·g           c1 = 1 − β1ᵗ
    d = β2·d + (1 − β2)·Δ           c2 = 1 − β2ᵗ
    n = β3·n + (1 − β3)·u²          c3 = 1 − β3ᵗ
    s = lr·(m/c1 + β2·d/c2) / (√(n/c3) + eps)
    w = (w − s) / (1 + lr·λ)        no_prox: w = w·(1 − lr·λ) − s
    ```

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of the mean of their differences, and the weight of a difference.
        beta_3: β3, the decay of the mean square.
        eps: Added to the root in the denominator.
        weight_decay: λ, decoupled from the gradient.
        max_grad_norm: Above 0, a global-norm clip that runs after `grad_clip`, over all groups.
        no_prox: Whether to decay before the step, as `AdamW` does, and not after it.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Adan(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.9, 2.1])

    References:
        Xie et al. (2022), "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep
        Models". <https://arxiv.org/abs/2208.06677>
    """

    _rule_type = AdanRule

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        beta_1: float = 0.98,
        beta_2: float = 0.92,
        beta_3: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        max_grad_norm: float = 0.0,
        no_prox: bool = False,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(self._rule_type, locals()), lr, grad_clip, **options)


class AdanBelief(Adan):
    """`Adan` whose second moment follows the distance from the mean gradient, as AdaBelief's does.

    It has the arguments of `Adan`, and its formula but for one line:

    ```text
    n = β3·n + (1 − β3)·(u − m)²
    ```

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.AdanBelief(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.898, 2.102])

    References:
        The combination has no paper that we know of. The second moment is from Zhuang et al.
        (2020), "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients".
        <https://arxiv.org/abs/2010.07468>
    """

    _rule_type = AdanBeliefRule
