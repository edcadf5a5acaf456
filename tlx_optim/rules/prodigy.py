"""Prodigy (Mishchenko and Defazio, 2024)."""

import math
from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Numbers, Unpack
from tlx_optim.common.scalars import NumberOps, Scalar
from tlx_optim.ir.rule import average, bounded
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import MomentsRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class ProdigyRule(MomentsRule):
    eps: float = bounded(above=0)
    beta3: float | None
    decouple: bool
    use_bias_correction: bool
    safeguard_warmup: bool
    d0: float = bounded(above=0)
    d_coef: float = bounded(above=0)
    growth_rate: float = bounded(at_least=1, finite=False)

    conventions = ("torch",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta3 is not None:
            self._set(beta3=arguments.real("beta3", self.beta3, at_least=0, at_most=1))

    @property
    def decoupled(self) -> bool:
        return self.decouple

    @property
    def _beta3(self) -> float:
        return math.sqrt(self.beta_2) if self.beta3 is None else self.beta3

    def slots(self) -> dict[str, float]:
        # `moved` is the first weight less the present one. Taking that difference in each step
        # would keep two or three of its digits in float32, since the first steps are so small.
        return super().slots() | {"s": 0.0, "moved": 0.0}

    def exact_slots(self) -> tuple[str, ...]:
        return ("moved",)

    def shared_numbers(self) -> dict[str, float]:
        return {"d": self.d0, "d_max": self.d0, "d_numerator": 0.0, "k": 0.0}

    def shared_settings(self) -> dict[str, float]:
        names = "d0", "d_coef", "growth_rate"
        return {"beta3": self._beta3, **{name: getattr(self, name) for name in names}}

    def scalars(self, t: Scalar, lr: Scalar, *, shared: StepScalars) -> Numbers:
        d, step = shared.d, shared.d * lr
        if self.use_bias_correction:
            c1, c2 = self.corrections(shared.k + 1)
            step = step * c2 / c1
        return {
            "step": step,
            "old_d": d,
            "progress_gain": d / self.d0 * step,
            "s_gain": d / self.d0 * (d if self.safeguard_warmup else step),
        }

    def sums(self, ops: Ops, k: StepScalars, w: Value, g: Value, *slots: Value) -> dict[str, Value]:
        g, (_, _, s, moved) = self._penalized(w, g), slots
        terms = {"progress": k.progress_gain * (g * moved), "size": abs(self._next_s(ops, k, s, g))}
        return {name: ops.where(k.lr > 0, term, 0) for name, term in terms.items()}

    def next_shared(self, ops: NumberOps, shared: StepScalars, sums: StepScalars) -> Numbers:
        # Until some gradient is not 0, there is nothing to go by. A NaN must not stop the step.
        waits = sums.size <= 0
        numerator = self._beta3 * shared.d_numerator + sums.progress
        estimate = self.d_coef * numerator / ops.where(waits, 1.0, sums.size)
        # The first rise of d is not held to growth_rate.
        d = ops.where(shared.d > self.d0, shared.d, ops.maximum(shared.d, estimate))
        d_max = ops.maximum(shared.d_max, estimate)
        d = ops.minimum(d_max, d * self.growth_rate)
        new = {"d": d, "d_max": d_max, "d_numerator": numerator, "k": shared.k + 1}
        kept = {name: ops.where(waits, getattr(shared, name), value) for name, value in new.items()}
        return kept | {"moves": ops.where(waits, 0.0, 1.0)}

    def update(self, ops: Ops, k: StepScalars, w: Value, g: Value, *slots: Value) -> list[Value]:
        g, (m, v, s, moved) = self._penalized(w, g), slots
        scaled = k.old_d * g
        m = _unless_idle(ops, k, average(self.beta_1, m, scaled), m)
        v = _unless_idle(ops, k, average(self.beta_2, v, scaled * scaled), v)
        direction = (m if self.beta_1 else k.d * g) / (ops.sqrt(v) + k.d * self.eps)
        if self.decoupled:
            direction = direction + self.weight_decay * w
        descent = k.moves * k.step * direction
        w, moved = (
            _unless_idle(ops, k, w - descent, w),
            _unless_idle(ops, k, moved + descent, moved),
        )
        return [w, m, v, self._next_s(ops, k, s, g), moved]

    def _penalized(self, w: Value, g: Value) -> Value:
        return g if self.decoupled else g + self.weight_decay * w

    def _next_s(self, ops: Ops, k: StepScalars, s: Value, g: Value) -> Value:
        return _unless_idle(ops, k, s + (k.s_gain * g - (1 - self._beta3) * s), s)


def _unless_idle(ops: Ops, k: StepScalars, new: Value, old: Value) -> Value:
    """A group whose rate is 0 stays as it is."""
    return ops.where(k.lr > 0, new, old)


class Prodigy(Optimizer):
    """Adam that estimates its own step size `d`. Leave `lr` at 1, or give it a schedule.

    It has the defaults and the arithmetic of the `prodigyopt` package. `opt.d` is the estimate.

    ```text
    γ = d·lr                        with use_bias_correction: γ·√(1 − β2ᵗ) / (1 − β1ᵗ)
    m = β1·m + (1 − β1)·d·g
    v = β2·v + (1 − β2)·d²·g²
    s = β3·s + (d/d0)·γ·g           with safeguard_warmup: d in place of γ
    r = β3·r + Σ (d/d0)·γ·g·(w₀ − w)
    d = max(d, d_coef·r / Σ |s|)    by at most growth_rate
    w −= γ·(m / (√v + d·eps) + λ·w)
    ```

    The sums run over all weights of all groups, and over all ranks. w₀ − w is the sum of Prodigy's
    own steps, so it leaves out what other code has done to a weight. Groups may differ in `lr`,
    and a group whose `lr` is 0 is left as it is.

    Args:
        beta_1: β1, the decay of the mean of the gradients.
        beta_2: β2, the decay of the mean of their squares.
        beta3: β3, the decay of the two sums behind `d`. None is √β2.
        eps: Times `d`, it is added to the root in the denominator.
        weight_decay: λ.
        decouple: With False, λ·w joins the gradient instead.
        use_bias_correction: Whether to correct γ as Adam does, which acts as a warm-up.
        safeguard_warmup: Whether to keep `lr` out of s, so that a warm-up does not inflate `d`.
        d0: The first value of `d`.
        d_coef: Scales the estimate of `d`. Tune this, and not `lr`.
        growth_rate: The largest factor by which `d` grows in a step, after its first rise.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w, opt = np.array([1.0, -2.0]), tlx_optim.Prodigy()
        >>> for _ in range(300):
        ...     opt.apply_gradients([(2 * w, w)])
        >>> bool(abs(w).max() < 0.01), opt.d > 0.01
        (True, True)

    References:
        Mishchenko and Defazio (2024), "Prodigy: An Expeditiously Adaptive Parameter-Free Learner".
        <https://arxiv.org/abs/2306.06101>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 1.0,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(ProdigyRule, locals()), lr, grad_clip, **options)
