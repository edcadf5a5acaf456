"""Stochastic gradient descent, with and without momentum."""

from dataclasses import dataclass

from tlx_optim.clip import Clips
from tlx_optim.common.aliases import Unpack
from tlx_optim.common.scalars import Scalar
from tlx_optim.ir.rule import DecayRule, NativeCall, bounded, is_positive
from tlx_optim.ir.trace import Ops, StepScalars, Value
from tlx_optim.optimizer import Optimizer
from tlx_optim.rules.base import Options, lr_comes_first, rule_from
from tlx_optim.state.settings import LearningRate


@dataclass(frozen=True, kw_only=True)
class SGDRule(DecayRule):
    momentum: float = bounded(at_least=0)
    dampening: float = bounded(at_least=0, at_most=1)
    nesterov: bool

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

    def scalars(self, t: Scalar, lr: Scalar) -> dict[str, Scalar]:
        is_damped = 1.0 if self.convention == "mlx" else is_positive(t - 1)
        return {"is_damped": is_damped, "step": 1.0 if self._lr_in_buffer else lr}

    def update(
        self, ops: Ops, k: StepScalars, w: Value, g: Value, *slots: Value
    ) -> tuple[Value, ...]:
        w, g = self.decay(k, w, g)
        if not self.momentum:
            return (w - k.lr * g,)
        g = self._inflow(k, g)
        buffer = self.momentum * slots[0] + g
        direction = g + self.momentum * buffer if self.nesterov else buffer
        return w - k.step * direction, buffer

    def _inflow(self, k: StepScalars, g: Value) -> Value:
        g = (1 - self.dampening * k.is_damped) * g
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


class SGD(Optimizer):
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

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.SGD(lr=0.1)
        >>> opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)
        array([0.7, 2.4])

    References:
        Sutskever et al. (2013), "On the importance of initialization and momentum in deep
        learning". <https://proceedings.mlr.press/v28/sutskever13.html>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        grad_clip: Clips = None,
        *,
        dampening: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(rule_from(SGDRule, locals()), lr, grad_clip, **options)


class Momentum(SGD):
    """`SGD` with `nesterov` among its positional arguments. `SGD` describes them all.

    `momentum` is 0 by default here too. With μ for it, λ for `weight_decay`, and no other option:

    ```text
    b = μ·b + g + λ·w
    w −= lr·b
    ```

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.array([1.0, 2.0])
        >>> opt = tlx_optim.Momentum(lr=0.1, momentum=0.9)
        >>> for _ in range(2):
        ...     opt.apply_gradients([(np.array([3.0, -4.0]), w)])
        >>> w.round(3)  # The second step is 1.9 times the first.
        array([0.13, 3.16])

    References:
        Sutskever et al. (2013), "On the importance of initialization and momentum in deep
        learning". <https://proceedings.mlr.press/v28/sutskever13.html>
    """

    @lr_comes_first
    def __init__(
        self,
        lr: LearningRate = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        grad_clip: Clips = None,
        *,
        dampening: float = 0.0,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        Optimizer.__init__(self, rule_from(SGDRule, locals()), lr, grad_clip, **options)
