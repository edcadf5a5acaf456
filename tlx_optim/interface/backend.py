"""`Backend`: all that the optimizer asks of a framework.

Its methods come in sections: tensors, gradients, memory, norms, sparse gradients, replicas and
compiled steps. A framework with much to say on one of them has a mixin for it, in its own file.
"""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from tlx_optim.common.aliases import Gradient, Grads, Loss, Number, Param, Tensor, Weight, Weights
from tlx_optim.interface.matrices import Matrices
from tlx_optim.interface.models import Models
from tlx_optim.ir.code import HALF_DTYPES
from tlx_optim.ir.packing import bits_of_bfloat16

T = TypeVar("T")

#: Two error messages for frameworks that average the replicas' gradients in the backward pass.
SECOND_PASS = (
    "this forward pass has been differentiated already, and the replicas would not average a "
    "second backward pass. Take the gradients of all the weights in one call, or run the model "
    "again."
)
BEFORE_THE_AVERAGE = (
    "in_backward=True would apply each gradient before the replicas have averaged it: leave it out "
    "in a distributed run"
)
#: A norm copies its tensor to float64, so a tensor with more values is measured in pieces.
NORM_VALUES = 1 << 23
_MATH = ("sqrt", "abs", "maximum", "minimum", "where", "sum", "max", "stack")


def math_of(module: object, **overrides: Callable[..., Tensor]) -> SimpleNamespace:
    """Make a backend's `math`: the functions with NumPy's names and meanings.

    They are `sqrt`, `abs`, `maximum`, `minimum`, `where`, `sum`, `max` and `stack`. `maximum` and
    `minimum` must pass a NaN on from either side. `floor` and `cos` are optional: only a schedule
    that is given a tensor needs them, and small slots need `floor`.

    Args:
        module: A module or other object that has these functions as attributes.
        **overrides: Those that `module` lacks, or has with another meaning, by name.

    Example:
        >>> import numpy as np
        >>> from tlx_optim.backends import math_of
        >>> math = math_of(np, sum=np.add.reduce)
        >>> float(math.sum(math.sqrt(np.array([9.0, 16.0]))))
        7.0
    """
    optional = [name for name in ("floor", "cos") if name in overrides or hasattr(module, name)]
    names = [*_MATH, *optional]
    return SimpleNamespace(**{name: overrides.get(name) or getattr(module, name) for name in names})


def unwrap_keras(tensor: Param) -> Weight:
    """The framework's own variable inside a Keras variable. Any other tensor is returned as is."""
    is_keras = type(tensor).__module__.startswith("keras.")
    return getattr(tensor, "value", tensor) if is_keras else tensor


def attributes(tensors: Sequence[Tensor], *names: str) -> list[list[Any]]:
    """For each name, that attribute of every tensor. A tuple for each tensor is far slower."""
    return [list(map(attrgetter(name), tensors)) for name in names]


class Rows(NamedTuple):
    """A sparse gradient: `values[i]` belongs to row `indices[i]`, and no row comes twice."""

    indices: Tensor
    values: Tensor


class Backend(ABC):
    """A framework, as the optimizer sees it.

    A subclass sets `name` and `math`, and defines `is_tensor`, `dtype`, `to_numpy`, `from_numpy`,
    `new_weight`, `cast` and `assign`. The other methods have defaults that are right for eager
    tensors with NumPy's operators. Dtypes are strings such as "float32".

    Attributes:
        name (str): What `backend=` and `TL_BACKEND` call it.
        math (SimpleNamespace): Its functions with NumPy's names, from `math_of`.
        has_addresses (bool): Whether `addresses` works, as generated CPU kernels need.

    Example:
        >>> import numpy as np, tlx_optim
        >>> backend = tlx_optim.get_backend("torch")
        >>> w = backend.new_weight(np.zeros(2, "float32"))
        >>> backend.write(w, np.array([1.0, 2.0]))
        >>> backend.dtype(w), backend.to_numpy(w)
        ('float32', array([1., 2.], dtype=float32))
    """

    name: ClassVar[str]
    math: ClassVar[SimpleNamespace]
    #: A `tlx_optim.kernels.choice.Kernels`, if the framework has kernels of its own.
    kernels: Any = None
    #: Operations along axes. Without them, matrix rules run in NumPy and `slot_dtype` is refused.
    matrices: Matrices | None = None

    @cached_property
    def models(self) -> Models:
        """What reads the framework's models. The default knows none."""
        return Models(self)

    # ---- Tensors ---------------------------------------------------------------------------------

    @abstractmethod
    def is_tensor(self, value: object) -> bool:
        """Whether `value`, which may be any object, is a tensor or a weight of this framework."""

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str:
        """The dtype of `tensor`, as a string such as "float32"."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """A copy of the whole `tensor`. bfloat16 comes as float32."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        """A tensor with a copy of `array`, on the device of `like`."""

    @abstractmethod
    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        """A trainable weight with a copy of `array`, in `dtype` or else in the array's."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """`tensor` in `dtype`. It may be `tensor` itself."""

    @abstractmethod
    def assign(self, target: Tensor, value: Tensor) -> None:
        """Overwrite `target`, a weight or a slot, in place. `value` has its shape and dtype."""

    def version(self) -> str:
        """The framework's version."""
        return "unknown"

    def unwrap(self, tensor: Param) -> Weight:
        """The weight that `tensor` stands for, if it is a wrapper such as a Keras variable."""
        return tensor

    def unwrap_each(self, params: Sequence[Param]) -> list[Weight]:
        """`unwrap` for weights that the user passes together, and that may be new."""
        return list(map(self.unwrap, params))

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        """The sizes of `tensor`.

        A size that a gradient does not know, in a graph or when sparse, is None.
        """
        return tuple(tensor.shape)

    def device(self, tensor: Tensor) -> str:
        """The name of the device that `tensor` is on, such as "cpu"."""
        return "cpu"

    def widest_dtype(self, like: Tensor) -> str:
        """The most precise float dtype on the device of `like`. Norms are computed in it."""
        return "float64"

    def is_trainable(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a weight, and is not frozen."""
        return True

    def looks_swapped(self, grad: Gradient, weight: Weight) -> bool:
        """Whether a pair, of any two objects, seems to have the weight first."""
        if not (self.is_tensor(grad) and self.is_trainable(grad)):
            return False
        return weight is None or (self.is_tensor(weight) and not self.is_trainable(weight))

    def read(self, tensor: Tensor) -> Tensor:
        """The value of `tensor`, a weight or a slot, to compute with."""
        return tensor

    def copy(self, tensor: Tensor) -> Tensor:
        """The values of `tensor`, in memory of their own."""
        return tensor * 1

    def peek(self, tensor: Tensor) -> np.ndarray:
        """The whole `tensor`, only to be read. bfloat16 comes as its bits, in uint16.

        A backend may give the tensor's own memory, which spares `save` a copy.
        """
        array = self.to_numpy(tensor)
        return bits_of_bfloat16(array) if self.dtype(tensor) == "bfloat16" else array

    def memory_to_write(self, tensor: Tensor) -> np.ndarray | None:
        """The memory of `tensor`, which `load` then overwrites. bfloat16 comes as uint16.

        It is None unless the tensor lies on the host in C order, and may be changed in place.
        """
        return None

    #: A NumPy dtype of two bytes in which `write` also takes bfloat16, if it can.
    numpy_bfloat16: np.dtype | None = None
    #: Whether `write` copies a transposed array faster than NumPy could put it in C order.
    transposes_quickly = False

    def write(self, target: Tensor, array: np.ndarray) -> None:
        """Overwrite `target`, a weight, a buffer or a slot, with an `array` of its shape."""
        with self.updating():
            self.assign(target, self.cast(self.from_numpy(array, target), self.dtype(target)))

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        """A new slot of `value` in `dtype`, with the shape, device and memory order of `weight`."""
        return self.from_numpy(np.full(self.shape(weight), value, dtype), weight)

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Weight) -> Tensor:
        """A new slot of `value`, in `shape` and `dtype`.

        It is whole on every rank, and on the device of `like`.
        """
        return self.variable(np.full(shape, value, dtype), like)

    def scalar(self, value: Number, dtype: str, like: Tensor) -> Tensor:
        """`value`, a number or a tensor, as a tensor of `dtype` that combines with `like`."""
        if self.is_tensor(value):
            return self.cast(value, dtype)
        return self.from_numpy(np.array(value, dtype), like)

    def multiples(self, count: int, factor: int, modulus: int, like: Tensor) -> Tensor:
        """The vector of `i * factor % modulus` for each i below `count`, in the dtype of `like`."""
        return self.from_numpy((np.arange(count) * factor % modulus).astype(self.dtype(like)), like)

    def for_users(self, tensor: Tensor) -> Tensor:
        """`tensor` in a dtype that code outside `updating` can compute with."""
        return tensor

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        """A float32 `tensor`, with its values rounded to those that `dtype` has."""
        return self.cast(self.cast(tensor, dtype), "float32")

    def to_broadcast(self, op: str, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """The operands of one elementwise operation, for a compiler that needs a hint on them."""
        return operands

    def updating(self) -> AbstractContextManager[object]:
        """The context that every update runs in. No gradient may be recorded in it."""
        return nullcontext()

    # ---- Gradients -------------------------------------------------------------------------------

    #: Whether `gradients` takes a loss that has been computed. If not, it takes only a function.
    takes_tensors = True
    #: Whether `hand_over` works.
    hands_over_gradients = False
    #: Whether weights have a `.grad`, and so `take_grad_attributes` and `set_grad_attributes` work.
    uses_grad_attributes = False

    def recording(self) -> AbstractContextManager[object]:
        """The context in which a loss must be computed to be differentiated later."""
        return nullcontext()

    def gradients_enabled(self) -> AbstractContextManager[object]:
        """The context that the closure of `apply_gradients` runs in."""
        return self.recording()

    def gradients(
        self, loss: Loss, weights: Weights, scale: Number = None, totals: Grads | None = None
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
            f"the {self.name} backend cannot differentiate. "
            "Compute the gradients yourself and pass them to apply_gradients()."
        )

    def hand_over(
        self, loss: Loss, weights: Weights, take: Callable[[int, Gradient], None]
    ) -> Tensor:
        """Differentiate a loss, and return it, without ever holding all the gradients.

        As soon as the gradient of `weights[i]` is complete, it goes to `take(i, gradient)`.
        """
        raise NotImplementedError

    def gradient_versions(self, totals: Grads) -> object:
        """A value that changes when `gradients` overwrites one of `totals`."""
        return None

    def check_loss(self, loss: Tensor) -> Tensor:
        """Return `loss` if it is a tensor of one element, and else raise."""
        if not self.is_tensor(loss):
            raise TypeError(
                f"the loss must be a {self.name} tensor or a function that returns one, "
                f"got {type(loss).__module__}.{type(loss).__name__}"
            )
        if any(size not in (1, None, -1) for size in self.shape(loss)):
            raise ValueError(
                f"the loss must be one number, but has the shape {self.shape(loss)}. "
                "Take its mean or its sum."
            )
        return loss

    def add_gradients(self, a: Gradient, b: Gradient) -> Gradient:
        """The sum of two gradients of one weight. Either may be sparse."""
        return a + b

    def added_to(self, totals: Grads | None, grads: Grads) -> list[Gradient]:
        """Each of `grads` plus its total, for `gradients` to return. A None counts as zero."""
        if totals is None or all(grad is None for grad in grads):
            return list(grads)
        sums = []
        for total, grad in zip(totals, grads):
            if total is None or grad is None:
                sums.append(grad if total is None else total)
            else:
                sums.append(self.add_gradients(self.widened(total), self.widened(grad)))
        return sums

    def widened(self, grad: Gradient) -> Gradient:
        """`grad` in float32 if it has half precision, where a long sum would stop growing."""
        if self.dtype(grad) not in HALF_DTYPES:
            return grad
        return self.unscale(grad, 1.0, "float32")

    def unscale(self, grad: Gradient, scale: Number, dtype: str) -> Gradient:
        """A dense or sparse gradient divided by `scale`, computed and returned in `dtype`."""
        return self.cast(grad, dtype) / self.scalar(scale, dtype, grad)

    def has_grad_attributes(self, weights: Weights) -> bool:
        """Whether the framework's own backward pass has left more than zeros in some `.grad`."""
        return False

    def take_grad_attributes(self, weights: Weights) -> list[Gradient]:
        """Return the `.grad` of each weight, and set it to None."""
        raise NotImplementedError

    def set_grad_attributes(self, weights: Weights, grads: Grads) -> None:
        """Set `.grad` of weights that have none. A gradient has its weight's dtype, or is None."""
        raise NotImplementedError

    def fills_other_grad_attributes(self, handing_over: bool) -> bool:
        """Whether `gradients` (or `hand_over`) also adds to `.grad` of weights not in its list."""
        return False

    def unless_edited(self, exact: Gradient, shown: Gradient) -> Gradient:
        """A float32 sum of gradients, with the edits that the user has made to `.grad`.

        `shown` is the `.grad`, which began as `exact` rounded to half precision. The result has the
        values of `exact` where `shown` still agrees with it, and those of `shown` elsewhere.
        """
        cast, dtype = self.cast, self.dtype
        rounded, now = cast(cast(exact, dtype(shown)), dtype(exact)), cast(shown, dtype(exact))
        return self.math.where(rounded == now, exact, now)

    def edit_grad_attributes(
        self, hook: Callable[[], None], weights: Weights, grads: Sequence[Tensor]
    ) -> list[Gradient]:
        """Run `hook` with copies of `grads` in `.grad`, and return what it leaves there."""
        raise TypeError(
            f"{self.name} weights have no .grad for a bare grad_clip function to edit. "
            "Use tlx_optim.GradClip(fn), where fn takes and returns a list of gradients."
        )

    # ---- Memory ----------------------------------------------------------------------------------

    #: Whether `addresses` works, so that generated kernels can write to weights on the CPU.
    has_addresses = False

    def weight_fault(self, tensor: Tensor) -> str | None:
        """Why `tensor` cannot be updated in place, as in "is read-only"; None if it can."""
        return None

    def gradient_fault(self, grad: Gradient, weight: Weight) -> str | None:
        """Why `grad` cannot be applied to `weight`, or None. The caller checks shape and dtype."""
        there, here = map(self.device, (grad, weight))
        return None if there == here else f"is on {there}, but the weight is on {here}"

    def fingerprint(self, weights: Weights, grads: Grads) -> object:
        """A summary of `weights` and `grads`, such as their shapes and dtypes, to compare by `==`.

        The optimizer takes it on every step, and while it stays equal, repeats no checks and keeps
        its kernels. With `has_addresses` it must cover the weights' addresses and every tensor's
        memory order.
        """
        return (
            [(self.shape(x), self.dtype(x), self.device(x)) for x in (*weights, *grads)],
            list(map(self.is_trainable, weights)),
            list(map(self.is_sparse, grads)),
        )

    def watch(
        self, weights: Weights, slots: Sequence[Tensor], grads: Grads
    ) -> Callable[[Grads], bool]:
        """A function of later gradients: whether the fingerprint and slots are unchanged."""

        def taken(grads: Grads) -> object:
            return self.fingerprint(weights, grads), self.has_addresses and self.addresses(slots)

        expected = taken(grads)
        return lambda later: taken(later) == expected

    def irregularity(self, weight: Weight) -> str | None:
        """Why `weight` is not one plain block of memory, as in "the weight has gaps"; or None."""
        return None

    def is_row_major(self, weight: Weight) -> bool:
        """Whether a weight with no `irregularity` is known to be contiguous in C order."""
        return False

    def align(self, tensor: Tensor, weight: Weight) -> Tensor:
        """`tensor` itself if it has the device and memory order of `weight`, else such a copy."""
        return tensor

    def has_address(self, tensor: Tensor) -> bool:
        """Whether `addresses` gives a real address for `tensor`, and not only a handle."""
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
        """Whether `flattened` and `slice_rows` give views of `tensor` that can be assigned to."""
        return False

    def flattened(self, tensor: Tensor) -> Tensor:
        """A row-major tensor as a vector."""
        return tensor.reshape((-1,))

    def slice_rows(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        """A view of some places along the first axis."""
        return tensor[start:stop]

    def pieces(self, tensors: Sequence[Tensor], limit: int, multiple: int) -> list[list[Tensor]]:
        """Cut tensors of one shape at the same places, into views of up to `limit` values.

        Each piece starts at a multiple of `multiple` values. Tensors that are not row-major are cut
        between the rows of their first axis, so their pieces can be larger.
        """
        if math.prod(self.shape(tensors[0])) <= limit:
            return [list(tensors)]
        if all(map(self.is_row_major, tensors)):
            tensors = list(map(self.flattened, tensors))
        height, *others = self.shape(tensors[0])
        width = math.prod(others)
        unit = multiple // math.gcd(multiple, width)
        units = math.ceil(height / unit)
        # Pieces of even sizes, since a short last one would take as many launches as any other.
        count = math.ceil(units / max(limit // (unit * width), 1))
        step = math.ceil(units / count) * unit
        starts = range(0, height, step)
        return [[self.slice_rows(x, i, min(i + step, height)) for x in tensors] for i in starts]

    def mark_written(self, weights: Weights) -> None:
        """Tell autograd that a kernel has written to `weights` through their addresses."""

    def drop_caches(self, weights: Weights) -> None:
        """Drop the framework's cached copies of weights, such as autocast's casts of them."""

    def copies(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """`copy` of each tensor."""
        return list(map(self.copy, tensors))

    def thread_count(self) -> int:
        """The threads of a generated CPU kernel: `OMP_NUM_THREADS`, or else one for each core."""
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if wanted.isdigit():
            return max(1, int(wanted))
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    # ---- Norms -----------------------------------------------------------------------------------

    def norm(self, tensor: Tensor, order: float = 2) -> Tensor:
        """The norm of `order` 1, 2 or infinity, in the widest dtype. No square overflows."""
        ops, wide = self.math, self.widest_dtype(tensor)
        if 0 in self.shape(tensor):
            return self.scalar(0.0, wide, tensor)
        if self.has_views(tensor):
            pieces = self.pieces([tensor], NORM_VALUES, multiple=8)
            if len(pieces) > 1:
                return self.global_norm([piece for (piece,) in pieces], order)
        x = self.cast(tensor, wide)
        if order == 1:
            return ops.sum(ops.abs(x))
        if order == 2 and self.dtype(tensor) != wide:
            return ops.sqrt(ops.sum(x * x))
        zero, one, largest = (self.scalar(n, wide, x) for n in (0, 1, np.finfo(wide).max / 8))
        peak = ops.maximum(ops.max(ops.abs(x)), zero)
        if order == math.inf:
            # Not every framework's max passes a NaN on.
            return peak + ops.sum(ops.where(x != x, x, zero))
        # In units of the largest value, the squares cannot overflow.
        unit = ops.minimum(ops.maximum(peak, one), largest)
        x = x / unit
        return unit * ops.sqrt(ops.sum(x * x))

    def norms(self, tensors: Sequence[Tensor], order: float = 2) -> Tensor:
        """A vector of each tensor's norm, on the device of the first."""
        return self.math.stack([self.norm(x, order) for x in tensors])

    def global_norm(self, tensors: Sequence[Tensor], order: float) -> Tensor:
        """The norm of all the tensors together, on the device of the first."""
        return self.norm(self.norms(tensors, order), order)

    # ---- Sparse gradients ------------------------------------------------------------------------

    def is_sparse(self, grad: Gradient) -> bool:
        """Whether `grad` holds only some rows. If it can, the next two methods must work."""
        return False

    def sparse_rows(self, grad: Gradient) -> Rows:
        """The rows of a sparse gradient. The values of a row that comes twice are summed."""
        raise NotImplementedError

    def densify(self, grad: Gradient, weight: Weight) -> Tensor:
        """A sparse gradient as a dense tensor with the shape of `weight`."""
        raise NotImplementedError

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """A copy of the rows at `indices`."""
        return tensor[indices]

    def put_rows(self, target: Tensor, indices: Tensor, values: Tensor) -> None:
        """Overwrite the rows at `indices`, in place."""
        target[indices] = values

    # ---- Replicas --------------------------------------------------------------------------------

    #: Whether `after_update` broadcasts the weights, so that `param_sync_iter` has a meaning.
    broadcasts_weights = False

    def accelerators(self) -> list[str]:
        """The devices that the framework sees, besides the CPU."""
        return []

    def reduce(self, grads: list[Gradient], weights: Weights) -> list[Gradient]:
        """Combine `grads`, those of `weights`, across replicas, unless the backward pass has."""
        return grads

    def is_sharded(self, weight: Weight) -> bool:
        """Whether each rank holds only a part of `weight`."""
        return False

    def cuts_blocks(self, weight: Weight) -> bool:
        """Whether a block of an 8-bit slot could run across two shards of `weight`."""
        return False

    def sharded_scales(self, scales: Tensor, weight: Weight) -> Tensor:
        """Shard the scales of an 8-bit slot, one for each block, as `weight` is sharded."""
        raise NotImplementedError

    def may_hold_back_gradients(self, weights: Weights) -> bool:
        """Whether a backward pass may give no gradients now, and add them to a later one's."""
        return False

    def replica(self) -> Hashable | None:
        """Which replica is running, if several share this process and its optimizer; else None."""
        return None

    def once_for_replicas(self, action: Callable[[], None]) -> None:
        """Wait until every `replica` gets here. Then run `action` once, outside all of them."""
        action()

    def after_update(self, weights: Weights, iterations: int, sync_iter: int | None) -> None:
        """Called after each eager update. `sync_iter` is the optimizer's `param_sync_iter`."""

    def is_chief(self) -> bool:
        """Whether this is the process that writes files."""
        return True

    def barrier(self) -> None:
        """Wait for every process to get here."""

    # ---- Compiled steps --------------------------------------------------------------------------

    #: Whether a device can record a step that runs now, and replay it with no Python.
    has_captures = False
    #: Whether `to_native` gives pure functions, whose hyperparameters may be traced.
    has_pure_steps = False

    def trace(self) -> Hashable | None:
        """What identifies the graph (and replica) being traced; None while running eagerly."""
        return None

    def graph_ops(self) -> Backend:
        """The backend that adds operations to the graph being traced. Eagerly it is this one."""
        return self

    def outside_graph(self, weight: Param) -> Param:
        """The real weight, given what stands for it in the graph being traced."""
        return weight

    def call_hook(self, hook: Callable[[list[Tensor]], Grads], grads: list[Tensor]) -> Grads:
        """Call a user's `GradClip` on `grads`. A graph's backend may have to do more for that."""
        return hook(grads)

    def eagerly(self, action: Callable[[], T]) -> T:
        """Run `action` now and once, outside the graph being traced."""
        return action()

    def steps_in_lockstep(self, weights: Weights) -> bool:
        """Whether the graph that steps `weights` only ever runs while their counts are equal."""
        return False

    def at_trace_end(self, check: Callable[[], None]) -> None:
        """Call `check` when the graph being traced is complete."""

    def variable(self, array: np.ndarray, like: Tensor) -> Tensor:
        """A tensor that compiled graphs read afresh on every call, and may `assign`."""
        return self.from_numpy(array, like)


class GraphBackend(Backend):
    """Adds operations to the graph being traced. `eager` is the framework's usual backend."""

    def __init__(self, eager: Backend) -> None:
        self.eager = eager

    def is_tensor(self, value: object) -> bool:
        return self.eager.is_tensor(value)

    def dtype(self, tensor: Tensor) -> str:
        return self.eager.dtype(tensor)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return self.eager.to_numpy(tensor)

    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        return self.eager.new_weight(array, dtype)

    def is_trainable(self, tensor: Tensor) -> bool:
        return self.eager.is_trainable(tensor)

    def weight_fault(self, tensor: Tensor) -> str | None:
        return self.eager.weight_fault(tensor)
