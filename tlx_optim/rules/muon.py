"""Muon (Jordan et al., 2024), with the scale of Liu et al. (2025)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar, one_minus_power
from tlx_optim.ir.rule import DecoupledRule, MatrixRule, Rule, bounded
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.adam import AdamWRule
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.rules.nadam import MOMENTUM_DECAY, NadamRule
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class MuonRule(DecoupledRule, MatrixRule):
    momentum: float = bounded(at_least=0, below=1)
    nesterov: bool
    ns_steps: int = bounded(at_least=0, at_most=99)
    scale: str
    beta_1: float = bounded(at_least=0, below=1)
    beta_2: float = bounded(at_least=0, below=1)
    eps: float = bounded(at_least=0)
    ns_coefficients: tuple[float, ...]
    ns_eps: float = bounded(at_least=0)
    use_muon: bool | None

    conventions = ("torch", "keras", "optax")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_muon is not None:
            self._set(use_muon=arguments.flag("use_muon", self.use_muon))
        given = arguments.several("ns_coefficients", self.ns_coefficients, 3)
        self._set(
            scale=arguments.choice("scale", self.scale, ("adamw", "original", "spectral")),
            ns_coefficients=tuple(arguments.real("ns_coefficients", x) for x in given),
        )

    def rule_for_others(self) -> Rule:
        shared = "beta_1", "beta_2", "eps", "weight_decay", "maximize", "convention"
        settings = {name: getattr(self, name) for name in shared}
        if self.convention == "optax" and self.nesterov:
            return NadamRule(**settings, momentum_decay=MOMENTUM_DECAY, decoupled_weight_decay=True)
        return AdamWRule(**settings, amsgrad=False, bias_correction=True)

    def _forced_kind(self) -> bool | None:
        return self.use_muon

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
        g = g if self.convention == "keras" else (1 - self.momentum) * g
        b = self.momentum * b + g
        if self.convention == "optax":
            u = self.momentum * k.next * b + k.now * g if self.nesterov else k.now * b
        else:
            u = self.momentum * b + g if self.nesterov else b
        u = u.reshape(self.shape[0], -1)
        outputs, inputs = u.shape
        # The iteration multiplies by the smaller of the two Gram matrices.
        x = self.orthogonalized(ops, u.T).T if outputs > inputs else self.orthogonalized(ops, u)
        aspect = outputs / max(inputs, 1)
        scales = {
            "adamw": 0.2 * max(outputs, inputs) ** 0.5,
            "original": max(1, aspect) ** 0.5,
            "spectral": aspect**0.5,
        }
        return w - k.lr * scales[self.scale] * x.reshape(self.shape), b

    def orthogonalized(self, ops: Ops, x: Value) -> Value:
        """Newton-Schulz iterations, which take each singular value to about 1."""
        a, b, c = self.ns_coefficients
        norm, eps = ops.norm(x), self.ns_eps
        x = x / (ops.maximum(norm, eps) if self.convention == "torch" else norm + eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x


class Muon(Optimizer):
    """Orthogonalized momentum for the matrices of hidden layers, and `AdamW` for all else.

    On matrices it is `torch.optim.Muon`, with other defaults, and without its bfloat16. Pass
    `params=model`, so that it can tell them from embeddings, position tables, the output layer over
    a vocabulary, norms and biases. It takes each expert of a stack as a matrix.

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
        ns_coefficients: (a, b, c), of the iteration's polynomial.
        ns_eps: The least norm that U is divided by.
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
        ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315),
        ns_eps: float = 1e-7,
        use_muon: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(MuonRule, locals()), lr, grad_clip, **options)
