"""Adafactor (Shazeer and Stern, 2018)."""

from dataclasses import dataclass
from typing import Any

from tlx_optim import arguments
from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import DecoupledRule, MatrixRule, Slot, bounded, lerp
from tlx_optim.rules.base import RuleOptimizer
from tlx_optim.scalars import minimum

#: Where a whole row and a whole column have no gradient, their product underflows in float32.
_TINY = 1e-37


@dataclass(frozen=True)
class AdafactorRule(DecoupledRule, MatrixRule):
    beta_2_decay: float = bounded(-0.8, at_most=0)
    #: The least root mean square of a gradient (None for the dtype's epsilon), and of a weight.
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = bounded(1.0, at_least=1)

    conventions = ("torch", "keras", "mindspore")

    def __post_init__(self) -> None:
        super().__post_init__()
        first, second = arguments.several("eps", self.eps, 2)
        first = None if first is None else arguments.real("eps[0]", first, at_least=0)
        self._set(eps=(first, arguments.real("eps[1]", second, at_least=0)))

    def slots(self) -> dict[str, float | Slot]:
        if len(self.shape) < 2:
            return {"mean_square": 0.0}
        *batch, rows, columns = self.shape
        return {
            "row_mean_square": Slot(0.0, (*batch, rows, 1)),
            "column_mean_square": Slot(0.0, (*batch, 1, columns)),
        }

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        return {"share": t**self.beta_2_decay, "rho": minimum(lr, t**-0.5)}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, *slots: Value) -> tuple[Value, ...]:
        least = ops.epsilon if self.eps[0] is None else self.eps[0]
        square, floor = g * g, least * least
        if self.convention != "torch":  # The others add eps[0] to each square, and have no floors.
            square = square + (floor if self.eps[0] is None else least)
            least, floor = 0, _TINY
        if len(self.shape) < 2:
            v = lerp(slots[0], square, k.share)
            slots = (v,)
        else:
            rows = lerp(slots[0], ops.mean(square, -1), k.share)
            columns = lerp(slots[1], ops.mean(square, -2), k.share)
            v, slots = rows / ops.maximum(ops.mean(rows, -2), least) * columns, (rows, columns)
        u = g / ops.sqrt(ops.maximum(v, floor))
        decayed = self.decay(k, w, g)[0]
        size = _rms(ops, decayed if self.convention == "keras" else w)
        step = k.rho * ops.maximum(size, self.eps[1])
        if self.convention == "mindspore":
            decayed = w * (1 - step * self.weight_decay)
        return decayed - step / ops.maximum(_rms(ops, u) / self.d, 1) * u, *slots


def _rms(ops: Ops, x: Value) -> Value:
    return ops.sqrt(ops.mean(x * x))


class Adafactor(RuleOptimizer, rule=AdafactorRule, lr=0.01):
    """Adafactor, equal to `torch.optim.Adafactor` on the checkpoint's layout.

    Pass `params=model`, so that it knows each weight's layout.
    """
