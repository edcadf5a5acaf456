"""Schedule-free AdamW (Defazio et al., 2024).

z takes the steps, x is its running average, and the model holds y = (1 - beta_1) z + beta_1 x, at
which the gradients are taken. x follows from the other two, and is not stored.
"""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar, maximum, minimum, one_minus_power, where
from tlx_optim.ir.rule import DecayRule, average, bounded, lerp
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class ScheduleFreeAdamWRule(DecayRule):
    beta_1: float = bounded(above=0, at_most=1)
    beta_2: float = bounded(at_least=0, below=1)
    eps: float = bounded(at_least=0)
    warmup_steps: int = bounded(at_least=0)

    conventions = ("torch", "keras", "optax")

    def slots(self) -> dict[str, float]:
        return {"z": 0.0, "mean_square": 0.0}

    def slots_of_weights(self) -> tuple[str, ...]:
        return ("z",)

    def tallies(self) -> tuple[str, ...]:
        return "lr_max", "weight_sum"

    def scalars(self, t: Scalar, lr: Scalar, *earlier: Scalar) -> dict[str, Scalar]:
        lr_max = maximum(earlier[0], lr * self._warmth(t))
        # optax's warmup starts at 0, but its average goes by the rate of the next step.
        lr = lr * self._warmth(t - 1 if self.convention == "optax" else t)
        weight = 1.0 if self.convention == "keras" else lr_max * lr_max
        weight_sum = earlier[1] + weight
        share = weight / where(weight_sum > 0, weight_sum, 1)
        return {
            "lr_max": lr_max,
            "weight_sum": weight_sum,
            "is_first": where(t > 1, 0, 1),
            "share": share,
            "correction": one_minus_power(self.beta_2, t) ** 0.5,
            "z_step": lr,
            "lead": where(t > 1, (1 - self.beta_1) * (1 - share), 0),
        }

    def _warmth(self, t: Scalar) -> Scalar:
        return minimum(t / self.warmup_steps, 1) if self.warmup_steps else 1

    def update(
        self, ops: Ops, k: StepScalars, y: Value, g: Value, z: Value, v: Value
    ) -> tuple[Value, ...]:
        start, v = lerp(z, y, k.is_first), average(self.beta_2, v, g * g)
        u = k.correction * (g / (ops.sqrt(v) + self.eps * k.correction))
        y, u = self.decay(k, y, u)
        new_z = start - k.z_step * u
        # Without `u`, which XLA would store if it had two uses.
        return lerp(y, new_z, k.share) + k.lead * (new_z - z), new_z, v

    def averaged_weight(self, ops: Ops, k: StepScalars, y: Value, *slots: Value) -> Value:
        return lerp(y, slots[0], 1 - 1 / self.beta_1)


class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its iterates in place of a decay of `lr`. Evaluate inside `averaged()`.

    Equal to the `schedulefree` package's `AdamWScheduleFree`.

    ```text
    γ = lr·min(1, t/warmup_steps)   γ_max is the largest γ so far
    c = γ_max² / Σ γ_max²           the sum is over all steps so far
    v = β2·v + (1 − β2)·g²          c2 = 1 − β2ᵗ
    z −= γ·(g / (√(v/c2) + eps) + λ·w)
    x = (1 − c)·x + c·z
    w = (1 − β1)·z + β1·x
    ```

    z starts as w, and `averaged()` shows x. So does `eval()`, in `tlx_optim.torch`.

    Args:
        beta_1: β1, above 0: the share of the average in the weights that the model holds.
        beta_2: β2, the decay of the mean of the squared gradients.
        eps: Added to the root in the denominator.
        weight_decay: λ, decoupled from the gradient, and taken at w.
        warmup_steps: The length of a linear warm-up of `lr`; 0 for none.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.ScheduleFreeAdamW(lr=0.1)
        >>> for _ in range(3):
        ...     opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)  # The weights to train with.
        array([0.79, 2.21])
        >>> with opt.averaged():
        ...     w.round(3)  # The weights to evaluate.
        array([0.8, 2.2])

    References:
        Defazio et al. (2024), "The Road Less Scheduled". <https://arxiv.org/abs/2405.15682>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.0025,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        warmup_steps: int = 0,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(ScheduleFreeAdamWRule, locals()), lr, grad_clip, **options)
