"""Muon (Jordan et al., 2024), with the scale of Liu et al. (2025)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from tlx_optim.clip import Clips
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar, one_minus_power
from tlx_optim.ir.rule import DecayRule, DecoupledRule, MatrixRule, Rule, average, bounded
from tlx_optim.ir.trace import PRODUCT_DTYPES, Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import AdamWRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.rules.nadam import MOMENTUM_DECAY, NadamRule
from tlx_optim.state.settings import LearningRate

#: The a, b and c of one Newton-Schulz step.
Triple = tuple[float, float, float]
_TRIPLE = "ns_coefficients, or each of its steps,"
#: A smaller matrix spends its time on the calls, and steps that share a Gram matrix make more.
_LEAST_SIZE_FOR_GRAM = 128
#: When the first three steps may share one: rounding errors average out in a large matrix.
_LEAST_SIZE_FOR_THREE, _MOST_GROWTH = 768, 42


@dataclass(frozen=True, kw_only=True)
class AveragedMomentumRule(DecayRule):
    """Muon without the orthogonalization, which is what MLX's does to a vector."""

    momentum: float
    nesterov: bool

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def update(self, ops: Ops, k: StepScalars, w: Value, g: Value, b: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        b = average(self.momentum, b, g)
        return w - k.lr * (average(self.momentum, b, g) if self.nesterov else b), b


@dataclass(frozen=True, kw_only=True)
class MuonRule(DecoupledRule, MatrixRule):
    momentum: float = bounded(at_least=0, below=1)
    nesterov: bool
    ns_steps: int = bounded(at_least=0, at_most=99)
    scale: str
    beta_1: float = bounded(at_least=0, below=1)
    beta_2: float = bounded(at_least=0, below=1)
    eps: float = bounded(at_least=0)
    ns_coefficients: Triple | Sequence[Triple]
    ns_eps: float = bounded(at_least=0)
    ns_dtype: str | None
    use_muon: bool | None

    conventions = ("torch", "keras", "optax", "mlx")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_muon is not None:
            self._set(use_muon=arguments.flag("use_muon", self.use_muon))
        if self.ns_dtype is not None:
            self._set(ns_dtype=arguments.choice("ns_dtype", self.ns_dtype, PRODUCT_DTYPES))
        given = self.ns_coefficients
        is_by_step = arguments.is_list(given) and any(map(arguments.is_list, given))
        if is_by_step and len(given) != self.ns_steps:
            raise ValueError(
                f"ns_coefficients has {len(given)} steps, but ns_steps is {self.ns_steps}. "
                f"Pass ns_steps={len(given)}, or one (a, b, c) for each of those steps."
            )
        self._set(
            scale=arguments.choice("scale", self.scale, ("adamw", "original", "spectral")),
            ns_coefficients=tuple(map(_triple, given)) if is_by_step else _triple(given),
        )

    @property
    def decoupled(self) -> bool:
        return self.convention != "mlx"

    def rule_for_others(self) -> Rule:
        if self.convention == "mlx" and self.use_muon is not False:
            own = "momentum", "nesterov", "weight_decay", "maximize", "convention"
            return AveragedMomentumRule(**{name: getattr(self, name) for name in own})
        shared = "beta_1", "beta_2", "eps", "weight_decay", "maximize", "convention"
        settings = {name: getattr(self, name) for name in shared}
        if self.convention == "optax" and self.nesterov:
            return NadamRule(**settings, momentum_decay=MOMENTUM_DECAY, decoupled_weight_decay=True)
        return AdamWRule(**settings, amsgrad=False, bias_correction=self.convention != "mlx")

    def _forced_kind(self) -> bool | None:
        return True if self.use_muon is None and self.convention == "mlx" else self.use_muon

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        """optax's bias corrections, of the gradient and of the buffer."""
        if self.convention != "optax":
            return {}
        return {
            "now": 1 / one_minus_power(self.momentum, t),
            "next": 1 / one_minus_power(self.momentum, t + 1),
        }

    def update(self, ops: Ops, k: StepScalars, w: Value, g: Value, b: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        share = 1 if self.convention == "keras" else 1 - self.momentum
        b = self.momentum * b + share * g
        if self.convention != "optax":
            u = self.momentum * b + share * g if self.nesterov else b
        else:
            u = self.momentum * k.next * b + k.now * share * g if self.nesterov else k.now * b
        x = self.orthogonalized(ops, u.reshape(self.shape[0], -1))
        outputs, inputs = x.shape
        aspect = outputs / max(inputs, 1)
        # MLX takes a kernel's width over its input channels, which is seldom above 1.
        is_unscaled = self.convention == "mlx" and len(self.shape) > 2
        scales = {
            "adamw": 0.2 * max(outputs, inputs) ** 0.5,
            "original": 1 if is_unscaled else max(1, aspect) ** 0.5,
            "spectral": aspect**0.5,
        }
        return w - k.lr * scales[self.scale] * x.reshape(self.shape), b

    def orthogonalized(self, ops: Ops, x: Value) -> Value:
        """Newton-Schulz iterations, which take each singular value to about 1."""
        norm, eps = ops.norm(x), self.ns_eps
        x = x / (ops.maximum(norm, eps) if self.convention == "torch" else norm + eps)
        x = ops.cast(x, self.ns_dtype)
        for steps in _runs(self._coefficients_by_step, *sorted(x.shape)):
            x = _iterated(ops, x, steps)
        return x

    @property
    def _coefficients_by_step(self) -> tuple[Triple, ...]:
        given: Any = self.ns_coefficients
        return given if isinstance(given[0], tuple) else (given,) * self.ns_steps


def _runs(steps: Sequence[Triple], short: int, long: int) -> list[Sequence[Triple]]:
    """Cuts the steps into runs that share a Gram matrix, for a matrix of these two sizes.

    Each step multiplies that matrix's rounding errors by a², so the runs are short. These stay
    within twice the error of single steps in bfloat16, on real gradients too.
    """
    if short < _LEAST_SIZE_FOR_GRAM or long < 1.5 * short:
        return [[step] for step in steps]
    growth = math.prod(abs(a) for a, _, _ in steps[:3])
    is_stable = short >= _LEAST_SIZE_FOR_THREE and growth <= _MOST_GROWTH
    starts = [0, *([] if is_stable else [2]), *range(3, len(steps), 2), len(steps)]
    return [steps[start:stop] for start, stop in pairwise(starts) if steps[start:stop]]


def _iterated(ops: Ops, x: Value, steps: Sequence[Triple]) -> Value:
    """Takes Newton-Schulz steps that share one Gram matrix, R = X·Xᵀ.

    A step multiplies X by Z = a·I + b·R + c·R², and so turns R into Z·R·Z. All these are small
    and symmetric. The long X is multiplied only once, by Q, the product of every Z.
    """
    is_tall = x.shape[0] > x.shape[1]
    symmetric = partial(ops.matmul, symmetric=True)

    def times_x(factor: Value, add: Value | None = None, beta: float = 1.0) -> Value:
        return ops.matmul(*((x, factor) if is_tall else (factor, x)), add, beta=beta)

    r, q = symmetric(x.T, x) if is_tall else symmetric(x, x.T), None
    for a, b, c in steps:
        # Z less a·I: a product adds that part with no rounding of Z's diagonal.
        z = symmetric(r, r, r, alpha=c, beta=b)
        if len(steps) == 1:
            return times_x(z, x, a)
        q = ops.add_identity(z, a) if q is None else symmetric(z, q, q, beta=a)
        rz = symmetric(r, z, r, beta=a)
        r = symmetric(z, rz, rz, beta=a)  # Nothing reads the last one, so it is never computed.
    assert q is not None
    return times_x(q)


def _triple(given: object) -> Triple:
    a, b, c = (arguments.real("ns_coefficients", x) for x in arguments.several(_TRIPLE, given, 3))
    return a, b, c


class Muon(Optimizer):
    """Orthogonalized momentum for the matrices of hidden layers, and `AdamW` for all else.

    On matrices it is `torch.optim.Muon`, with other defaults, and in float32 unless `ns_dtype` says
    otherwise. Pass `params=model`, so that it can tell them from embeddings, position tables, the
    output layer over a vocabulary, norms and biases. It takes each expert of a stack as a matrix.

    ```text
    w *= 1 − lr·λ
    M = μ·M + (1 − μ)·g
    U = μ·M + (1 − μ)·g             without nesterov: U = M
    X = U / max(‖U‖, ns_eps)
    A = X·Xᵀ;  X = a·X + (b·A + c·A²)·X     ns_steps times
    w −= lr·s·X
    ```

    Args:
        momentum: μ.
        weight_decay: λ, decoupled from the gradient, for matrices and the other weights alike.
        split: Cuts each weight along its outputs into parts, each a weight of its own: a number of
            equal parts, or a tuple of sizes. Set it in a group, as for a fused projection.
        nesterov: Whether to use Nesterov momentum.
        ns_steps: The number of Newton-Schulz iterations, which take each singular value towards 1.
        scale: "adamw" is s = 0.2·√max(out, in), "original" is s = √max(1, out/in), and "spectral"
            is s = √(out/in). With the first, steps are about as large as AdamW's, so the same `lr`
            suits both. They are smaller while the momentum has a low rank, as after one step on a
            tiny batch.
        beta_1: AdamW's decay of the mean of the gradients.
        beta_2: AdamW's decay of the mean of their squares.
        eps: What AdamW adds to the root in its denominator.
        ns_coefficients: (a, b, c), of the iteration's polynomial. Or a list with one such triple
            for each of the `ns_steps`, as Polar Express has.
        ns_eps: The least norm that U is divided by.
        ns_dtype: The precision of the iterations: "float32", "bfloat16" or "float16". None is
            float32, or float64 for such weights, and gives the same numbers on every framework.
            "auto" is bfloat16 where torch runs on hardware that has it, and otherwise None.
        use_muon: Set it in a group to override the model: False for AdamW, and True for Muon on
            every weight with two axes or more.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.zeros((2, 2))
        >>> opt = tlx_optim.Muon(lr=1.0, scale="original", use_muon=True)
        >>> opt.apply_gradients([(np.diag([100.0, 1.0]), w)])
        >>> w.diagonal().round(1)  # Both directions move about as far.
        array([-0.7, -0.7])

    References:
        - Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks".
          <https://kellerjordan.github.io/posts/muon/>
        - For `scale="adamw"`: Liu et al. (2025), "Muon is Scalable for LLM Training".
          <https://arxiv.org/abs/2502.16982>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        split: int | tuple[int, ...] = 1,
        nesterov: bool = True,
        ns_steps: int = 5,
        scale: str = "adamw",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        eps: float = 1e-8,
        ns_coefficients: Triple | Sequence[Triple] = (3.4445, -4.775, 2.0315),
        ns_eps: float = 1e-7,
        ns_dtype: str | None = None,
        use_muon: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(MuonRule, locals()), lr, grad_clip, **options)
