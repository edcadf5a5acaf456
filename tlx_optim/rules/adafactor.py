"""Adafactor (Shazeer and Stern, 2018)."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar, minimum
from tlx_optim.ir.rule import DecoupledRule, MatrixRule, Slot, bounded, lerp
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate

#: Where a whole row and a whole column have no gradient, their product underflows in float32.
_TINY = 1e-37
#: The default eps of optax and of MLX, and optax's `min_dim_size_to_factor`.
_PAPERS_EPS, _OPTAX_LEAST_SIZE = 1e-30, 128


@dataclass(frozen=True, kw_only=True)
class AdafactorRule(DecoupledRule, MatrixRule):
    beta_2_decay: float = bounded(at_most=0)
    #: The least root mean square of a gradient (None for the dtype's epsilon), and of a weight.
    eps: tuple[float | None, float]
    d: float = bounded(at_least=1)

    conventions = ("torch", "keras", "mindspore", "optax", "mlx")
    _is_symmetric = True

    def __post_init__(self) -> None:
        super().__post_init__()
        first, second = arguments.several("eps", self.eps, 2)
        first = None if first is None else arguments.real("eps[0]", first, at_least=0)
        self._set(eps=(first, arguments.real("eps[1]", second, at_least=0)))

    @property
    def _factored_axes(self) -> list[int]:
        """The axes of the rows and of the columns, counted from the end; none for a vector."""
        axes = list(range(-len(self.shape), 0))
        if self.convention == "optax":
            large = (axis for axis in axes if self.shape[axis] >= _OPTAX_LEAST_SIZE)
            axes = sorted(large, key=self.shape.__getitem__)
        return sorted(axes[-2:]) if len(axes) > 1 else []

    def slots(self) -> dict[str, float | Slot]:
        if not self._factored_axes:
            return {"mean_square": 0.0}
        rows, columns = list(self.shape), list(self.shape)
        columns[self._factored_axes[0]] = rows[self._factored_axes[1]] = 1
        return {
            "row_mean_square": Slot(0.0, tuple(rows)),
            "column_mean_square": Slot(0.0, tuple(columns)),
        }

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        rho = lr if self.convention == "optax" else minimum(lr, t**-0.5)
        return {"share": t**self.beta_2_decay, "rho": rho}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, *slots: Value
    ) -> tuple[Value, ...]:
        least = ops.epsilon if self.eps[0] is None else self.eps[0]
        square, floor = g * g, least * least
        if self.convention != "torch":  # The others add eps[0] to each square, and have no floors.
            default = _PAPERS_EPS if self.convention in ("optax", "mlx") else floor
            square = square + (default if self.eps[0] is None else least)
            least, floor = 0, _TINY
        if not self._factored_axes:
            v = lerp(slots[0], square, k.share)
            slots = (v,)
        else:
            down, across = self._factored_axes
            rows = lerp(slots[0], ops.mean(square, across), k.share)
            columns = lerp(slots[1], ops.mean(square, down), k.share)
            v, slots = rows / ops.maximum(ops.mean(rows, down), least) * columns, (rows, columns)
        u = g / ops.sqrt(ops.maximum(v, floor))
        decayed = self.decay(k, w, g)[0]
        size = _rms(ops, decayed if self.convention == "keras" else w)
        step = k.rho * ops.maximum(size, self.eps[1])
        if self.convention in ("mindspore", "mlx"):
            decayed = w * (1 - step * self.weight_decay)
        elif self.convention == "optax":
            decayed = w * (1 - self.weight_decay)
        return decayed - step / ops.maximum(_rms(ops, u) / self.d, 1) * u, *slots


def _rms(ops: Ops, x: Value) -> Value:
    return ops.sqrt(ops.mean(x * x))


class Adafactor(Optimizer):
    """Keeps a mean square for each row and each column of a matrix, and not for each value.

    Equal to `torch.optim.Adafactor` on the checkpoint's layout. Pass `params=model`, so that it
    knows each weight's layout.

    ```text
    β = 1 − t^beta_2_decay
    R = β·R + (1 − β)·(row means of g²)
    C = β·C + (1 − β)·(column means of g²)
    v = R·C / max(mean(R), eps₀)    for a vector: v = β·v + (1 − β)·g²
    u = g / √max(v, eps₀²)
    s = min(lr, 1/√t)·max(eps₁, RMS(w))
    w = w·(1 − lr·λ) − s·u / max(1, RMS(u)/d)
    ```

    So `lr` is relative: a share of the weight's root mean square, RMS(w).

    Args:
        beta_2_decay: At most 0: how fast β rises towards 1.
        eps: (eps₀, eps₁), the floors of a gradient's and of a weight's root mean square. None for
            eps₀ is the epsilon of float32, or of float64 for such weights.
        d: At least 1: the root mean square to which u is clipped.
        weight_decay: λ, decoupled from the gradient.
        split: Cuts each weight along its outputs into parts, each a weight of its own: a number of
            equal parts, or a tuple of sizes. Set it in a group, as for a fused projection.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.ones((4, 3))
        >>> opt = tlx_optim.Adafactor(lr=0.1)
        >>> opt.apply_gradients([(np.ones((4, 3)), w)])
        >>> slots = opt.state_dict()["weights"][0]["slots"]
        >>> {name: slot.shape for name, slot in slots.items()}
        {'row_mean_square': (4, 1), 'column_mean_square': (1, 3)}

    References:
        Shazeer and Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".
        <https://arxiv.org/abs/1804.04235>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.01,
        beta_2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001),
        d: float = 1.0,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        split: int | tuple[int, ...] = 1,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(AdafactorRule, locals()), lr, grad_clip, **options)
