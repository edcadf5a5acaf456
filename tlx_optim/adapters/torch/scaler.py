"""A `GradScaler` leaves unscaling and skipping to a fused optimizer, so that neither waits."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from tlx_optim.backends.torch import private
from tlx_optim.common.aliases import Gradient, Tensor
from tlx_optim.state.store import Edit, Progress, Store


def unscale(grads: Sequence[Gradient], scale: Tensor) -> None:
    """In place, as torch's fused optimizers leave `.grad`."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for grad in grads:
        if grad is not None and grad.dtype == torch.float16:
            raise ValueError(
                "unscaled float16 gradients would underflow: keep the weights in float32 under "
                "torch.autocast, or use an optimizer of tlx_optim with loss_scale="
            )
        if grad is not None:
            by_device.setdefault(grad.device, []).append(grad)
    with torch.no_grad():
        for device, alike in by_device.items():
            private.foreach_mul_(alike, scale.reciprocal().reshape(()).to(device))


class Correction:
    """Takes back the counts of a step that the host has counted, if the device has skipped it.

    It is called when the state is next used, as a rule by the next step. By then the device's flag
    has long arrived. `editing` is a block that takes a user's edits, and then shows the state.
    """

    def __init__(
        self,
        skip: Tensor,
        before: Progress,
        after: Progress,
        editing: Callable[[Edit], AbstractContextManager[None]],
    ) -> None:
        self._flag = skip.to("cpu", non_blocking=True, copy=True)
        self._arrival = (
            torch.cuda.current_stream(skip.device).record_event() if skip.is_cuda else None
        )
        self._before, self._after, self._editing = before, after, editing

    def __call__(self, store: Store) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
        if not self._flag.numpy().any():
            return
        with store.edit(sync=False) as edit, self._editing(edit):
            before, after, now = self._before, self._after, store.progress()
            # A count that the user has set since then stays.
            unedited = now.counts == after.counts
            counts = np.where(unedited, before.counts, now.counts)
            numbers = {
                name: np.where(unedited, before.numbers.get(name, 0.0), values)
                for name, values in now.numbers.items()
            }
            is_same_step = now.counters.iterations == after.counters.iterations
            counters = before.counters if is_same_step else now.counters
            edit.set_progress(Progress(counts, numbers, now.shared, counters))
