"""A `GradScaler` leaves unscaling and skipping to a fused optimizer, so that neither waits."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch

from tlx_optim.common.aliases import Gradient, Tensor
from tlx_optim.state.store import Counters, Store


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
            torch._foreach_mul_(alike, scale.reciprocal().reshape(()).to(device))


class Progress(NamedTuple):
    """The numbers of a store that a step changes."""

    counts: np.ndarray
    tallies: dict[str, np.ndarray]
    counters: Counters

    @classmethod
    def of(cls, store: Store) -> "Progress":
        size = len(store.records)
        tallies = {name: each.get(size) for name, each in store.tallies.items()}
        return cls(store.counts.get(size), tallies, store.counters())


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
        editing: Callable[[], AbstractContextManager[None]],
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
        with self._editing():
            before, after, now = self._before, self._after, Progress.of(store)
            # A count that the user has set since then stays.
            unedited = now.counts == after.counts
            store.counts.set(np.where(unedited, before.counts, now.counts))
            for name, values in now.tallies.items():
                store.tallies[name].set(np.where(unedited, before.tallies.get(name, 0.0), values))
            if now.counters.iterations == after.counters.iterations:
                store.set_counters(before.counters)
