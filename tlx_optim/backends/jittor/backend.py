"""Jittor variables as weights."""

from contextlib import AbstractContextManager
from operator import attrgetter

import jittor as jt
import numpy as np

from tlx_optim.backends.jittor import kernels
from tlx_optim.backends.jittor.models import JittorModels
from tlx_optim.backends.jittor.variables import constant, exactly, flat, replace
from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Tensor, Weight, Weights
from tlx_optim.interface.backend import math_of
from tlx_optim.ir.code import compute_dtype

_TRAITS = attrgetter("shape", "dtype")


@exactly()
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    shape = np.broadcast_shapes(*(tuple(each.shape) for each in (condition, a, b)))
    whole = [x if tuple(x.shape) == shape else x.broadcast(shape) for x in (condition, a, b)]
    return jt.ternary(*whole)


# Jittor's own pass on a NaN only from the left.
@exactly()
def _maximum(a: Tensor, b: Tensor) -> Tensor:
    return _where(b != b, b, jt.maximum(a, b))


@exactly()
def _minimum(a: Tensor, b: Tensor) -> Tensor:
    return _where(b != b, b, jt.minimum(a, b))


def _gradients(loss: Tensor, weights: Weights, *, keep_graph: bool) -> list[Gradient]:
    """Gradients that have no history, and are not computed yet."""
    # Jittor makes the zeros last, in the order of the targets, and numbers its variables as it
    # makes them. So the zeros for a target that is surely unused divide the two kinds.
    with jt.flag_scope(log_silent=1):
        divider, *grads = jt.grad(loss, [jt.empty((2,)), *weights], keep_graph)
    return [grad.stop_grad() if grad.id < divider.id else None for grad in grads]


_DEFAULT_SYNC_ITER = 10000


class JittorBackend(kernels.JittorNorms):
    name = "jittor"
    math = math_of(jt, where=_where, maximum=_maximum, minimum=_minimum)
    broadcasts_weights = True

    def __init__(self) -> None:
        if int(np.__version__.partition(".")[0]) >= 2:
            raise RuntimeError(
                f"Jittor {jt.__version__} silently computes wrong values under NumPy "
                f"{np.__version__}. Give it an environment of its own: pip install jittor 'numpy<2'"
            )
        self.kernels = kernels.JittorKernels(self)
        self.models = JittorModels(self)

    def version(self) -> str:
        return jt.__version__

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jt.Var)

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype)

    def device(self, tensor: Tensor) -> str:
        # One flag decides for all variables: Jittor moves them as it needs to.
        return "cuda" if jt.flags.use_cuda else "cpu"

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        widened = self.cast(tensor, "float32") if self.dtype(tensor) == "bfloat16" else tensor
        return widened.numpy()

    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        return constant(array)

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        return self.cast(constant(array), dtype or array.dtype.name).start_grad().sync()

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if self.dtype(tensor) == dtype:
            return tensor
        values = flat(tensor)
        if dtype == "bfloat16" and not jt.flags.use_cuda:
            values = kernels.round_to_bfloat16(values)
        return values.cast(dtype).reshape(tensor.shape)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def assign(self, target: Tensor, value: Tensor) -> None:
        replace(target, value)
        target.sync()

    def updating(self) -> AbstractContextManager[object]:
        # Automatic mixed precision would lower the dtype of the update too.
        return jt.no_grad(amp_reg=0)

    def is_trainable(self, tensor: Tensor) -> bool:
        return not tensor.is_stop_grad()

    def gradients_enabled(self) -> AbstractContextManager[object]:
        return jt.enable_grad()

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        with jt.enable_grad():
            value = self.check_loss(loss() if callable(loss) else loss)
            scaled = value if scale is None else value * scale
            # The caller who holds the loss may differentiate it again.
            grads = _gradients(scaled, weights, keep_graph=not callable(loss))
        # Computed now, or else each accumulated batch would add its graph to the queue.
        jt.sync([value, *(grad for grad in grads if grad is not None)])
        grads = self.added_to(totals, self.with_all_ranks_weights(grads, weights))
        return value, grads

    def add_gradients(self, a: Tensor, b: Tensor) -> Tensor:
        with self.updating():
            return (flat(a) + flat(b)).reshape(a.shape).sync()

    def unscale(self, grad: Gradient, scale: Number, dtype: str) -> Gradient:
        return super().unscale(flat(grad), scale, dtype).reshape(grad.shape)

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        traits = [(tuple(shape), str(dtype)) for shape, dtype in map(_TRAITS, (*weights, *grads))]
        return traits, list(map(jt.Var.is_stop_grad, weights)), jt.flags.use_cuda

    # Under `mpirun`, each collective is finished before the next is made, so that the ranks meet
    # in the same one: Jittor may run queued operations in any order. None takes half precision.

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        if not jt.in_mpi:
            return grads
        jt.sync(grads)
        return [
            self._widened(grad).mpi_all_reduce("mean").reshape(grad.shape).sync() for grad in grads
        ]

    def after_update(self, weights: Weights, iterations: int, sync_iter: int | None) -> None:
        # The first update too, as in Jittor: ranks that drew different weights rely on it.
        if jt.in_mpi and (iterations == 1 or iterations % (sync_iter or _DEFAULT_SYNC_ITER) == 0):
            for weight in weights:
                first = self._widened(weight).mpi_broadcast(0)
                self.assign(weight, self.cast(first, self.dtype(weight)))

    def is_chief(self) -> bool:
        return not jt.in_mpi or jt.rank == 0

    def barrier(self) -> None:
        if jt.in_mpi:
            jt.mpi.mpi_barrier()

    def with_all_ranks_weights(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        """`grads`, with zeros for weights that only other ranks used, so that all lists match."""
        if not jt.in_mpi:
            return grads
        used = constant(np.array([grad is not None for grad in grads], np.float32))
        return [
            jt.zeros_like(weight).stop_grad() if grad is None and users else grad
            for grad, weight, users in zip(grads, weights, used.mpi_all_reduce("add").numpy())
        ]

    def _widened(self, tensor: Tensor) -> Tensor:
        return self.cast(flat(tensor), compute_dtype(self.dtype(tensor)))
