"""Lion (Chen et al., 2023)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.ir.rule import DecoupledRule, average, bounded
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class LionRule(DecoupledRule):
    beta_1: float = bounded(at_least=0, at_most=1)
    beta_2: float = bounded(at_least=0, at_most=1)

    conventions = ("torch", "keras", "optax", "mlx")

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0}

    def update(self, ops: Ops, k: StepScalars, w: Value, g: Value, m: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        return w - k.lr * ops.sign(average(self.beta_1, m, g)), average(self.beta_2, m, g)


class Lion(Optimizer):
    """Moves each value by `lr`, against the sign of its momentum. Equal to timm's `Lion`.

    ```text
    w *= 1 − lr·λ
    w −= lr·sign(β1·m + (1 − β1)·g)
    m = β2·m + (1 − β2)·g
    ```

    Args:
        beta_1: β1, the share of the momentum in the step's direction.
        beta_2: β2, the decay of the momentum.
        weight_decay: λ, decoupled from the gradient.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Lion(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.9, 2.1])

    References:
        Chen et al. (2023), "Symbolic Discovery of Optimization Algorithms".
        <https://arxiv.org/abs/2302.06675>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.0001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(LionRule, locals()), lr, grad_clip, **options)
