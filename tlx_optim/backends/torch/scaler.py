"""A `GradScaler` leaves unscaling and skipping to a fused optimizer, so that neither waits."""

from collections.abc import Callable, Sequence

import torch

from tlx_optim.aliases import Gradient, Tensor
from tlx_optim.step.state import Store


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


def undo_if_skipped(
    store: Store, skip: Tensor, then: Callable[[], None]
) -> Callable[[Store], None]:
    """Call it before a step that the device may skip, and that the host counts in any case.

    The result takes those counts back. It is called when the state is next used, as a rule by the
    next step, and by then the flag has long arrived.
    """
    size, flag = len(store.records), skip.to("cpu", non_blocking=True, copy=True)
    arrival = torch.cuda.current_stream(skip.device).record_event() if skip.is_cuda else None
    counts, counters = store.counts.get(size), store.counters()
    tallies = {name: each.get(size) for name, each in store.tallies.items()}

    def undo(store: Store) -> None:
        if arrival is not None:
            arrival.synchronize()
        if flag.numpy().any():
            store.counts.set(counts)
            store.set_counters(counters)
            for name, each in store.tallies.items():
                each.set(tallies.get(name, 0 * each.get()))
            then()

    return undo
