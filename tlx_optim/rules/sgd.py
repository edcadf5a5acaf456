"""Stochastic gradient descent, with and without momentum."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tlx_optim.ir.trace import Ops, Value
from tlx_optim.rule import DecayRule, NativeCall, bounded, is_positive
from tlx_optim.rules.base import RuleOptimizer


@dataclass(frozen=True)
class SGDRule(DecayRule):
    momentum: float = bounded(0.0, at_least=0)
    _: KW_ONLY
    dampening: float = bounded(0.0, at_least=0, at_most=1)
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs momentum above 0 and dampening of 0")
        if self.dampening and not self.momentum:
            raise ValueError("dampening has no effect without momentum: set momentum above 0")

    @property
    def _lr_in_buffer(self) -> bool:
        return self.convention == "keras"

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0} if self.momentum else {}

    def scalars(self, t: Any, lr: Any) -> dict[str, Any]:
        return {"after_first": is_positive(t - 1), "step": 1.0 if self._lr_in_buffer else lr}

    def update(self, ops: Ops, k: Any, w: Value, g: Value, *slots: Value) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        if not self.momentum:
            return (w - k.lr * g,)
        g = self._inflow(k, g)
        buffer = self.momentum * slots[0] + g
        direction = g + self.momentum * buffer if self.nesterov else buffer
        return w - k.step * direction, buffer

    def _inflow(self, k: Any, g: Value) -> Value:
        g = (1 - self.dampening * k.after_first) * g
        return k.lr * g if self._lr_in_buffer else g

    def _native(self) -> NativeCall:
        if not self.momentum:
            return NativeCall("sgd", lambda k: {"lr": k.lr})
        scaled = self.dampening or self._lr_in_buffer
        return NativeCall(
            "nesterov" if self.nesterov else "momentum",
            lambda k: {"lr": k.step, "momentum": self.momentum},
            prepare=(lambda ops, k, g, buffer: (self._inflow(k, g), buffer)) if scaled else None,
        )


class SGD(RuleOptimizer, rule=SGDRule):
    """Stochastic gradient descent, with optional momentum. Equal to `torch.optim.SGD`.

    ```text
    g += λ·w
    b = μ·b + (1 − dampening)·g     undamped at t = 1
    w −= lr·b                       nesterov: w −= lr·(g + μ·b)
    ```

    Args:
        momentum: μ. At 0 no buffer is kept.
        weight_decay: λ, an L2 penalty that joins the gradient.
        dampening: The share of each gradient that is left out of the buffer. Needs momentum.
        nesterov: Whether to use Nesterov momentum. Needs momentum, and no dampening.
        **options: See `Optimizer`, which also describes `lr`, `grad_clip` and `maximize`.

    References:
        Sutskever et al. (2013), "On the importance of initialization and momentum in deep
        learning". <https://proceedings.mlr.press/v28/sutskever13.html>
    """


class Momentum(SGD, rule=SGDRule, before_grad_clip="nesterov"):
    """`SGD` with `nesterov` among its positional arguments. `SGD` describes them all.

    `momentum` is 0 by default here too. With μ for it, λ for `weight_decay`, and no other option:

    ```text
    b = μ·b + g + λ·w
    w −= lr·b
    ```

    References:
        Sutskever et al. (2013), "On the importance of initialization and momentum in deep
        learning". <https://proceedings.mlr.press/v28/sutskever13.html>
    """
