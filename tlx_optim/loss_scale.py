"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

from dataclasses import dataclass

from tlx_optim.common import arguments
from tlx_optim.common.scalars import Scalar, Traced, maximum, minimum, where
from tlx_optim.ir.rule import bounded, check_fields

_LARGEST_SCALE = 2.0**64


@dataclass(frozen=True)
class LossScale:
    """Multiplies the loss by a scale before the backward pass, and divides the gradients by it.

    A step with a gradient that is not finite is skipped. `loss_scale="dynamic"` is `LossScale()`.

    Args:
        initial_scale: The first scale, at least 1.
        growth_interval: The good steps in a row after which the scale grows.
        growth_factor: What it is then multiplied by, up to a scale of `2**64`.
        backoff_factor: What a skipped step multiplies it by, down to a scale of 1.

    Example:
        >>> import numpy as np, tlx_optim
        >>> w = np.zeros(1, "float32")
        >>> opt = tlx_optim.SGD(0.1, loss_scale=tlx_optim.LossScale(initial_scale=1024))
        >>> opt.apply_gradients([(np.float32([np.inf]), w)])
        >>> opt.skipped_steps, opt.current_loss_scale
        (1, 512.0)
    """

    initial_scale: float = bounded(65536.0, at_least=1)
    growth_interval: int = bounded(2000, at_least=1)
    growth_factor: float = bounded(2.0, at_least=1)
    backoff_factor: float = bounded(0.5, above=0, at_most=1)

    def __post_init__(self) -> None:
        check_fields(self)

    def _next(
        self, scale: Scalar, good_steps: Scalar, finite: bool | Traced
    ) -> tuple[Scalar, Scalar]:
        """The scale and the count of good steps in a row, after a step that was `finite` or not."""
        good_steps = where(finite, good_steps + 1, 0)
        grows = good_steps >= self.growth_interval
        factor = where(finite, where(grows, self.growth_factor, 1), self.backoff_factor)
        return maximum(minimum(scale * factor, _LARGEST_SCALE), 1.0), where(grows, 0, good_steps)


def checked_loss_scale(option: object) -> LossScale | None:
    if option is None or isinstance(option, LossScale):
        return option
    if isinstance(option, str) and arguments.choice("loss_scale", option, ["dynamic"]):
        return LossScale()
    raise TypeError(f'loss_scale must be "dynamic" or a tlx_optim.LossScale, got {option!r}')
