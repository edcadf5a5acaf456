"""Show the sums of `backward()` in the weights' `.grad` on torch and Paddle, until the step.

So the framework's `clip_grad_norm_`, `zero_grad` and `loss.backward()` act on them. An optimizer
takes them back out of `.grad` while it works, which keeps the sums of two optimizers apart.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tlx_optim.common.aliases import Gradient, Weight, Weights
from tlx_optim.interface.backend import Backend


class Shown(NamedTuple):
    """A weight whose `.grad` stands for its sum, though that may be None."""

    place: int
    weight: Weight
    #: The sum in float32, if `.grad` has it in half precision.
    exact: Gradient


def show(
    backend: Backend, weights: Weights, sums: Mapping[int, Gradient], taken: Collection[int]
) -> list[Shown]:
    """`sums` go by the weights' places. The weights with the ids `taken` show another's sums."""
    shown, grads = [], []
    for place, weight in enumerate(weights):
        total = sums.get(place)
        if id(weight) not in taken and (total is not None or backend.is_trainable(weight)):
            is_wider = total is not None and total.dtype != weight.dtype
            shown.append(Shown(place, weight, total if is_wider else None))
            grads.append(backend.cast(total, backend.dtype(weight)) if is_wider else total)
    backend.set_grad_attributes([each.weight for each in shown], grads)
    return shown


def take_back(backend: Backend, shown: list[Shown]) -> dict[int, Gradient]:
    """The sums by the weights' places, with whatever has been done to `.grad` meanwhile."""
    grads = backend.take_grad_attributes([each.weight for each in shown])
    return {
        place: grad if exact is None else backend.unless_edited(exact, grad)
        for (place, _, exact), grad in zip(shown, grads)
        if grad is not None
    }
