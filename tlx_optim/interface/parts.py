"""The optional parts of a backend. Each class here is what a backend gets if it leaves it out."""

import math
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from tlx_optim.common.aliases import Gradient, Grads, Param, Tensor, Weight, Weights
from tlx_optim.ir.code import HALF_DTYPES

T = TypeVar("T")

#: The error of a backend whose framework averages gradients in the backward pass.
SECOND_PASS = (
    "this forward pass has been differentiated already, and the replicas would not average a "
    "second backward pass. Take the gradients of all the weights in one call, or run the model "
    "again."
)
#: The same, for a gradient that is handed over during that pass.
BEFORE_THE_AVERAGE = (
    "in_backward=True would apply each gradient before the replicas have averaged it: leave it out "
    "in a distributed run"
)
#: A norm makes float64 copies, so that of a larger tensor is taken in pieces.
NORM_VALUES = 1 << 23


class Part:
    #: The attribute of the backend that holds this part.
    role: ClassVar[str]

    def __init__(self, backend: Any) -> None:
        self.backend = backend


class Autodiff(Part):
    role = "autodiff"
    #: Whether a loss that has been computed can be differentiated, and not only a function.
    takes_tensors = True
    #: Whether `hand_over` works.
    hands_over_gradients = False
    #: Whether weights have a `.grad`, and so `take_grad_attributes` and `set_grad_attributes` work.
    uses_grad_attributes = False

    def recording(self) -> AbstractContextManager[Any]:
        """The context in which a loss must be computed to be differentiated later."""
        return nullcontext()

    def gradients_enabled(self) -> AbstractContextManager[Any]:
        """The context of a closure."""
        return self.recording()

    def gradients(
        self, loss: Any, weights: Weights, scale: Any = None, totals: Grads | None = None
    ) -> tuple[Tensor, list[Gradient]]:
        """Differentiate a loss.

        Args:
            loss: A tensor, or a function that returns one. Pass the tensor to `check_loss`.
            weights: What to differentiate by.
            scale: What to multiply the loss by first, or None.
            totals: Earlier gradients or Nones, to add the new ones to. They may be overwritten.
                The sums for half-precision weights are float32, as `added_to` makes them.

        Returns:
            The loss, and the gradient of `loss * scale` for each trainable weight; None if unused.
            A loss that reaches no weight gives only Nones, and leaves `totals` as they are.
        """
        raise RuntimeError(
            f"the {self.backend.name} backend cannot differentiate. "
            "Compute the gradients yourself and pass them to apply_gradients()."
        )

    def hand_over(
        self, loss: Any, weights: Weights, take: Callable[[int, Gradient], None]
    ) -> Tensor:
        """Call `take(place, gradient)` as soon as each is whole, and keep none. Gives the loss."""
        raise NotImplementedError

    def versions(self, totals: Grads) -> Any:
        """A value that changes when `gradients` overwrites one of `totals`."""
        return None

    def check_loss(self, loss: Any) -> Tensor:
        if not self.backend.is_tensor(loss):
            raise TypeError(
                f"the loss must be a {self.backend.name} tensor or a function that returns one, "
                f"got {type(loss).__module__}.{type(loss).__name__}"
            )
        if any(size not in (1, None, -1) for size in self.backend.shape(loss)):
            raise ValueError(
                f"the loss must be one number, but has the shape {self.backend.shape(loss)}. "
                "Take its mean or its sum."
            )
        return loss

    def add_gradients(self, a: Gradient, b: Gradient) -> Gradient:
        return a + b

    def added_to(self, totals: Grads | None, grads: Grads) -> list[Any]:
        """`grads` added to `totals`, as `gradients` returns them."""
        if totals is None or all(grad is None for grad in grads):
            return list(grads)
        return [
            b if a is None else a if b is None else self.add_gradients(*map(self.widened, (a, b)))
            for a, b in zip(totals, grads)
        ]

    def widened(self, grad: Gradient) -> Gradient:
        """A half-precision gradient in float32, in which a long sum goes on growing."""
        if self.backend.dtype(grad) not in HALF_DTYPES:
            return grad
        return self.unscale(grad, 1.0, "float32")

    def unscale(self, grad: Gradient, scale: Any, dtype: str) -> Gradient:
        """A dense or sparse gradient divided by `scale`, computed and returned in `dtype`."""
        return self.backend.cast(grad, dtype) / self.backend.scalar(scale, dtype, grad)

    def has_grad_attributes(self, weights: Weights) -> bool:
        """Whether the framework's own backward pass has left more than zeros in some `.grad`."""
        return False

    def take_grad_attributes(self, weights: Weights) -> list[Gradient]:
        """The `.grad` of each weight, which is None afterwards."""
        raise NotImplementedError

    def set_grad_attributes(self, weights: Weights, grads: Grads) -> None:
        """Each weight has no `.grad` now, and each gradient has its weight's dtype or is None."""
        raise NotImplementedError

    def fills_other_grad_attributes(self, handing_over: bool) -> bool:
        """Whether `gradients`, or else `hand_over`, adds to `.grad` of weights not asked about."""
        return False

    def unless_edited(self, exact: Gradient, shown: Gradient) -> Gradient:
        """`shown` was `exact` in half precision. Where it has been edited since, it counts."""
        cast, dtype = self.backend.cast, self.backend.dtype
        rounded, now = cast(cast(exact, dtype(shown)), dtype(exact)), cast(shown, dtype(exact))
        return self.backend.math.where(rounded == now, exact, now)

    def edit_grad_attributes(
        self, hook: Callable[[], None], weights: Weights, grads: Sequence[Tensor]
    ) -> list[Gradient]:
        """What `hook` leaves in `.grad` of the weights, when it finds copies of `grads` there."""
        raise TypeError(
            f"{self.backend.name} weights have no .grad for a bare grad_clip function to edit. "
            "Use tlx_optim.GradClip(fn), where fn takes and returns a list of gradients."
        )


def attributes(tensors: Sequence[Tensor], *names: str) -> list[list[Any]]:
    """A list for each attribute: far cheaper than a tuple for each tensor."""
    return [list(map(attrgetter(name), tensors)) for name in names]


class Memory(Part):
    role = "memory"
    #: Whether `addresses` works, so that generated kernels can write to weights on the CPU.
    has_addresses = False

    def weight_fault(self, tensor: Tensor) -> str | None:
        """Why `tensor` cannot be updated in place, as in "is read-only"."""
        return None

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        """Why `grad` does not suit `weight`, beyond its shape and dtype."""
        there, here = map(self.backend.device, (grad, weight))
        return None if there == here else f"is on {there}, but the weight is on {here}"

    def fingerprint(self, weights: Weights, grads: Grads) -> Any:
        """A value that changes whenever a check or choice made for `weights` and `grads` might.

        It is taken on every step. With `has_addresses` it must cover the weights' addresses and
        every tensor's memory order.
        """
        backend = self.backend
        return (
            [(backend.shape(x), backend.dtype(x), backend.device(x)) for x in (*weights, *grads)],
            list(map(backend.is_trainable, weights)),
            list(map(backend.sparse.is_sparse, grads)),
        )

    def watch(
        self, weights: Weights, slots: Sequence[Tensor], grads: Grads
    ) -> Callable[[Grads], bool]:
        """A test of whether the weights, later gradients and the slots' addresses are as now."""

        def taken(grads: Grads) -> Any:
            return self.fingerprint(weights, grads), self.has_addresses and self.addresses(slots)

        expected = taken(grads)
        return lambda later: taken(later) == expected

    def irregularity(self, weight: Weight) -> str | None:
        """Why `weight` is not one plain block of memory, as in "the weight has gaps"."""
        return None

    def is_row_major(self, weight: Weight) -> bool:
        """Whether a regular weight is known to lie in memory in the order of its axes."""
        return False

    def align(self, tensor: Tensor, weight: Weight) -> Tensor:
        """`tensor` itself if it has the device and memory order of `weight`, else such a copy."""
        return tensor

    def has_address(self, tensor: Tensor) -> bool:
        """If not, `addresses` only shows whether `tensor` has moved, and not where it is."""
        return self.has_addresses

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        """Where each of `tensors` starts. No queued operation may still be using its memory."""
        raise NotImplementedError

    def storage_ends(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """Where the storage of each tensor ends, if it can be cut short under the tensor."""
        return None

    def extent(self, tensor: Tensor) -> tuple[int, int] | None:
        """The first and past-the-last address of `tensor`, or None if they are not known."""
        return None

    def has_views(self, tensor: Tensor) -> bool:
        """Whether `flattened` and `rows` share the memory of `tensor`, and can be assigned to."""
        return False

    def flattened(self, tensor: Tensor) -> Tensor:
        """A row-major tensor as a vector."""
        return tensor.reshape((-1,))

    def rows(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        return tensor[start:stop]

    def pieces(self, tensors: Sequence[Tensor], limit: int, multiple: int) -> list[list[Tensor]]:
        """Cut tensors of one shape alike, into views of up to `limit` values.

        Each piece starts at a multiple of `multiple` values. Tensors that are not row-major are cut
        between the rows of their first axis, so their pieces can be larger.
        """
        if math.prod(self.backend.shape(tensors[0])) <= limit:
            return [list(tensors)]
        if all(map(self.is_row_major, tensors)):
            tensors = list(map(self.flattened, tensors))
        height, *others = self.backend.shape(tensors[0])
        width = math.prod(others)
        unit = multiple // math.gcd(multiple, width)
        units = math.ceil(height / unit)
        # Pieces of even sizes, since a short last one would take as many launches as any other.
        count = math.ceil(units / max(limit // (unit * width), 1))
        step = math.ceil(units / count) * unit
        starts = range(0, height, step)
        return [[self.rows(x, i, min(i + step, height)) for x in tensors] for i in starts]

    def mark_written(self, weights: Weights) -> None:
        """Tell autograd that the memory of `weights` is written behind its back."""

    def drop_caches(self, weights: Weights) -> None:
        """Forget the copies of weights that the framework keeps until the next backward pass."""

    def copies(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(map(self.backend.copy, tensors))

    def thread_count(self) -> int:
        """The threads of a generated CPU kernel: `OMP_NUM_THREADS`, or else one for each core."""
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if wanted.isdigit():
            return max(1, int(wanted))
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1


class Norms(Part):
    role = "norms"

    def norm(self, tensor: Tensor, order: float = 2) -> Tensor:
        """The 1-, 2- or infinity-norm, in the widest dtype, with no overflow on the way."""
        backend = self.backend
        ops, wide = backend.math, backend.widest_dtype(tensor)
        if 0 in backend.shape(tensor):
            return backend.scalar(0.0, wide, tensor)
        if backend.memory.has_views(tensor):
            pieces = backend.memory.pieces([tensor], NORM_VALUES, multiple=8)
            if len(pieces) > 1:
                return self.global_norm([piece for (piece,) in pieces], order)
        x = backend.cast(tensor, wide)
        if order == 1:
            return ops.sum(ops.abs(x))
        if order == 2 and backend.dtype(tensor) != wide:
            return ops.sqrt(ops.sum(x * x))
        zero, one, largest = (backend.scalar(n, wide, x) for n in (0, 1, np.finfo(wide).max / 8))
        peak = ops.maximum(ops.max(ops.abs(x)), zero)
        if order == math.inf:
            # Not every framework's max passes a NaN on.
            return peak + ops.sum(ops.where(x != x, x, zero))
        unit = ops.minimum(ops.maximum(peak, one), largest)
        x = x / unit
        return unit * ops.sqrt(ops.sum(x * x))

    def each(self, tensors: Sequence[Tensor], order: float = 2) -> Tensor:
        """A vector of each tensor's norm, on the device of the first."""
        return self.backend.math.stack([self.norm(x, order) for x in tensors])

    def global_norm(self, tensors: Sequence[Tensor], order: float) -> Tensor:
        """The norm of all the tensors together, on the device of the first."""
        return self.norm(self.each(tensors, order), order)


class Matrices(Part):
    """Operations along axes. With no such part, matrix rules are computed in NumPy, and there are
    no small slots.
    """

    role = "matrices"
    #: Whether `mean` needs no wider dtype: it adds in a tree, so that errors stay small.
    has_accurate_mean = False
    #: Whether one weight is to come with no batch axes, which would hide from a compiler that its
    #: products are plain ones, and that it can be updated in place.
    drops_batch_of_one = False

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """In the dtype of both, whatever automatic mixed precision is on."""
        return a @ b

    def product_sum(self, a: Tensor, b: Tensor, c: Tensor, beta: float, alpha: float = 1) -> Tensor:
        product = self.matmul(a, b)
        return beta * c + (product if alpha == 1 else alpha * product)

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.transpose(tuple(axes))

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.reshape(tuple(shape))

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        """The axes stay, with the length 1."""
        return tensor.mean(tuple(axes), keepdims=True)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return list(tensor)

    def slice(self, tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return tensor[(*[slice(None)] * axis, slice(start, stop))]

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return np.concatenate(tensors, axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        """The bits of a float32 tensor as int32, or the reverse. No value is negative."""
        return tensor.view(dtype)

    def row_maxima(self, matrix: Tensor) -> Tensor:
        return matrix.max(1)

    def resize(self, vector: Tensor, length: int) -> Tensor:
        """Cut short, or followed by zeros."""
        missing = length - self.backend.shape(vector)[0]
        return self.with_zeros(vector, missing) if missing > 0 else vector[:length]

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        return np.pad(vector, (0, count))


class Rows(NamedTuple):
    """A sparse gradient: `values[i]` belongs to row `indices[i]`, and no row comes twice."""

    indices: Tensor
    values: Tensor


class Sparse(Part):
    role = "sparse"

    def is_sparse(self, grad: Gradient) -> bool:
        return False

    def rows(self, grad: Gradient) -> Rows:
        """A sparse gradient, with the values of repeated rows summed."""
        raise NotImplementedError

    def densify(self, grad: Gradient, weight: Weight) -> Tensor:
        raise NotImplementedError

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tensor[indices]

    def put_rows(self, target: Tensor, indices: Tensor, values: Tensor) -> None:
        target[indices] = values


class Replicas(Part):
    role = "replicas"
    #: Whether `after_update` broadcasts the weights, so that `param_sync_iter` has a meaning.
    broadcasts_weights = False

    def accelerators(self) -> list[str]:
        """The devices that the framework sees, besides the CPU."""
        return []

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        """`grads`, those of `weights`, combined across replicas if the backward pass has not."""
        return grads

    def is_sharded(self, weight: Weight) -> bool:
        return False

    def cuts_blocks(self, weight: Weight) -> bool:
        """Whether a block of an 8-bit slot could run across two shards of `weight`."""
        return False

    def sharded_scales(self, scales: Tensor, weight: Weight) -> Tensor:
        """For a sharded weight: each rank's part of a vector that has a value for each block."""
        raise NotImplementedError

    def may_hold_back_gradients(self, weights: Weights) -> bool:
        """Whether a backward pass may give no gradients now, and add them to a later one's."""
        return False

    def replica(self) -> Hashable | None:
        """Which replica is running, where several share this process and so one optimizer."""
        return None

    def once_for_replicas(self, action: Callable[[], None]) -> None:
        """Wait for every `replica` to get here, and run the first one's `action` outside them."""
        action()

    def after_update(self, weights: Weights, iterations: int, sync_iter: int | None) -> None:
        """Called after each eager update. `sync_iter` is the optimizer's `param_sync_iter`."""

    def is_chief(self) -> bool:
        """Whether this is the process that writes files."""
        return True

    def barrier(self) -> None:
        """Wait for every process to get here."""


class Tracer(Part):
    """A compiler that builds one graph of a whole step."""

    role = "tracer"
    #: Whether a device can record a step that runs now, and replay it with no Python.
    has_captures = False

    def trace(self) -> Hashable | None:
        """What identifies the graph (and replica) being traced; None while running eagerly."""
        return None

    def graph_ops(self) -> Any:
        """The backend whose operations go into the graph being traced, if there is one."""
        return self.backend

    def outside_graph(self, weight: Param) -> Param:
        """The weight itself, where the graph being traced holds a stand-in for it."""
        return weight

    def call_hook(self, hook: Callable[[list[Tensor]], Any], grads: list[Tensor]) -> Any:
        """Run a user's `GradClip`."""
        return hook(grads)

    def eagerly(self, action: Callable[[], T]) -> T:
        """Run `action` now and once, outside the graph being traced."""
        return action()

    def at_trace_end(self, check: Callable[[], None]) -> None:
        """Call `check` when the graph being traced is complete."""

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        """A tensor that compiled graphs read afresh on every call, and may `assign`."""
        return self.backend.from_numpy(array, like)
