"""Gradients on Paddle. `paddle.DataParallel` averages them itself, in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import paddle
import paddle.distributed as dist

from tlx_optim.backends.paddle import private
from tlx_optim.backends.recomputation import refuse_reentrant
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Tensor, Weight, Weights
from tlx_optim.interface.backend import BEFORE_THE_AVERAGE, SECOND_PASS, Backend


class PaddleAutodiff(Backend):
    hands_over_gradients = uses_grad_attributes = True

    def gradients_enabled(self) -> AbstractContextManager[object]:
        return paddle.enable_grad()

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        with paddle.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            scaled = value if scale is None else value * scale
        if scaled.stop_gradient:
            return value, [None] * len(weights)
        if in_group():
            return value, _backward_in_group(self, scaled, weights, totals or [None] * len(weights))
        keep_graph = not callable(loss)
        grads = paddle.grad(scaled, list(weights), retain_graph=keep_graph, allow_unused=True)
        refuse_reentrant(grads, scaled.grad_fn, lambda node: node.next_functions, "Recompute")
        return value, self.added_to(totals, grads)

    def hand_over(
        self, loss: Loss, weights: Weights, take: Callable[[int, Gradient], None]
    ) -> Tensor:
        if in_group():
            raise RuntimeError(BEFORE_THE_AVERAGE)
        with paddle.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
        if value.stop_gradient:
            return value
        refuse_reentrant([None], value.grad_fn, lambda node: node.next_functions, "Recompute")
        errors: list[BaseException] = []

        def when_ready(place: int, grad: Gradient) -> Gradient:
            # Paddle would turn an error into one of its own.
            if not errors and grad is not None and private.has_memory(grad):
                try:
                    take(place, grad)
                except BaseException as error:
                    errors.append(error)
            return paddle.zeros([], weights[place].dtype)  # What `grad` keeps in its place.

        # `paddle.grad` calls no hook of a weight.
        with _hooked(weights, [partial(when_ready, place) for place in range(len(weights))]):
            try:
                value.backward()
            finally:
                for weight in weights:
                    weight.clear_gradient(False)
        if errors:
            raise errors[0]
        return value

    def has_grad_attributes(self, weights: Weights) -> bool:
        grads = [grad for grad in map(private.grad_of, weights) if grad is not None]
        return any(
            grad.is_selected_rows() or bool(grad.astype("bool").any())
            for grad in grads
            if private.has_memory(grad)
        )

    def take_grad_attributes(self, weights: Weights) -> list[Gradient]:
        return _take_grads(weights)

    def set_grad_attributes(self, weights: Weights, grads: Grads) -> None:
        _put_grads(weights, grads)

    def fills_other_grad_attributes(self, handing_over: bool) -> bool:
        return handing_over or in_group()

    def add_gradients(self, a: Tensor, b: Tensor) -> Gradient:
        return paddle.add_n([a, b])

    def unscale(self, grad: Gradient, scale: Number, dtype: str) -> Gradient:
        if grad.is_selected_rows():
            return paddle.scale(grad, 1 / scale)
        return super().unscale(grad, scale, dtype)

    def edit_grad_attributes(
        self, hook: Callable[[], None], weights: Weights, grads: Grads
    ) -> list[Gradient]:
        def set_all(values: Grads) -> None:
            for weight in weights:
                weight.clear_gradient(False)
            _put_grads(weights, values)

        def copies() -> list[Gradient]:
            return [None if weight.grad is None else weight.grad.clone() for weight in weights]

        # A gradient may be the very `.grad` that is about to be cleared.
        saved, grads = copies(), [grad.clone() for grad in grads]
        try:
            set_all(grads)
            hook()
            return copies()
        finally:
            set_all(saved)


def _backward_in_group(
    backend: Backend, loss: Tensor, weights: Weights, totals: Grads
) -> list[Gradient]:
    """Take the gradients through `.grad`, since DataParallel does not see `paddle.grad`.

    The totals go in first, so that what was summed under `no_sync` is averaged with the rest.
    Sparse ones cannot, and need not: Paddle has no `no_sync` for them.
    """
    sparse = [total if total is not None and total.is_selected_rows() else None for total in totals]
    dense = [total if rows is None else None for total, rows in zip(totals, sparse)]
    reached = []

    def contiguous(grad: Gradient) -> Gradient:
        # The reducer silently leaves other gradients unaveraged, such as that of `x @ w.T`.
        reached.append(True)
        return grad.contiguous() if grad.is_dense() else None

    with _hooked(weights, [contiguous] * len(weights)):
        try:
            _put_grads(weights, dense)
            loss.backward()
        except SystemError as error:
            if "backward twice" not in str(error):
                raise
            raise RuntimeError(SECOND_PASS) from error
        finally:
            grads = _take_grads(weights)
    if not reached and any(total is not None for total in totals):
        return [None] * len(weights)
    return backend.added_to(sparse, grads)


@contextmanager
def _hooked(weights: Weights, hooks: Sequence[Callable[[Gradient], Gradient]]) -> Iterator[None]:
    """A block in which each weight has its hook. What was in `.grad` comes back after it."""
    saved = _take_grads(weights)
    handles = [weight.register_hook(hook) for weight, hook in zip(weights, hooks)]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
        _put_grads(weights, saved)


def _take_grads(weights: Weights) -> list[Gradient]:
    # Copies: clearing empties every alias, and the reducer uses its buffers again.
    with paddle.no_grad():
        grads = [None if each.grad is None else paddle.scale(each.grad) for each in weights]
    for weight in weights:
        weight.clear_gradient(False)
    return grads


def _put_grads(weights: Weights, grads: Grads) -> None:
    with paddle.no_grad():
        for weight, grad in zip(weights, grads):
            if grad is not None and grad.is_selected_rows():
                weight.grad = grad
            elif grad is not None:
                # Assigning would fail if the last `.grad` was sparse. This shares memory instead.
                is_alike = grad.dtype == weight.dtype
                private.share_as_grad(
                    weight, grad.clone() if is_alike else grad.astype(weight.dtype)
                )


def in_group() -> bool:
    """Whether `init_parallel_env` has joined this process to others."""
    return dist.is_initialized()


def refuse_gradients_in_graph() -> None:
    if in_group():
        raise RuntimeError(
            "DataParallel does not average gradients that are taken inside to_static. Compile the "
            "model alone, as in DataParallel(to_static(model)), and call the optimizer outside it."
        )


def _is_split(weight: Weight) -> bool:
    return weight.is_dist() or getattr(weight, "is_distributed", False)


class PaddleReplicas(Backend):
    def accelerators(self) -> list[str]:
        return [f"gpu:{index}" for index in range(paddle.device.cuda.device_count())]

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        if in_group() and any(map(_is_split, weights)):
            raise ValueError(
                "a weight is split across ranks, by fleet or by auto parallel. On Paddle, "
                "tlx_optim supports paddle.DataParallel, where each rank has whole weights."
            )
        return grads

    def is_chief(self) -> bool:
        return not in_group() or dist.get_rank() == 0

    def barrier(self) -> None:
        if in_group():
            dist.barrier()
