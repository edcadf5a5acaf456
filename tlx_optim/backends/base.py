"""What the optimizer needs from a framework.

A backend must define the abstract methods. The rest have defaults that are right for eager
tensors with NumPy's operators, and are overridden to go faster or to offer more.
"""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import numpy as np

from tlx_optim.backends.model import ModelTensor
from tlx_optim.kernels import interpreter
from tlx_optim.kernels.base import PATHS, Case, Offer, Unavailable
from tlx_optim.kernels.code import Code
from tlx_optim.kernels.interpreter import OpsKernel, Rows
from tlx_optim.kernels.native import NativeOps, native_offer

T = TypeVar("T")

_MATH = ("sqrt", "abs", "maximum", "minimum", "where", "sum", "max", "stack")

#: The error of a backend whose framework averages gradients in the backward pass.
SECOND_PASS = (
    "this forward pass has been differentiated already, and the replicas would not average a "
    "second backward pass. Take the gradients of all the weights in one call, or run the model "
    "again."
)


def math_of(module: Any, **overrides: Callable[..., Any]) -> SimpleNamespace:
    """A backend's `math`: the functions of `module` that have NumPy's names and meanings.

    `maximum` and `minimum` must pass a NaN on from either side. `floor` and `cos` are optional:
    only a schedule that is given a tensor needs them.
    """
    names = [*_MATH, *(n for n in ("floor", "cos") if n in overrides or hasattr(module, n))]
    return SimpleNamespace(**{name: overrides.get(name) or getattr(module, name) for name in names})


def attributes(tensors: Sequence[Any], *names: str) -> list[list[Any]]:
    """A list for each attribute: far cheaper than a tuple for each tensor."""
    return [list(map(attrgetter(name), tensors)) for name in names]


def unwrap_keras(tensor: Any) -> Any:
    """A Keras 3 variable stands for a variable of the framework that Keras runs on."""
    return (
        tensor.value
        if type(tensor).__module__.startswith("keras.") and hasattr(tensor, "value")
        else tensor
    )


class Backend(ABC):
    """One framework's tensors. Dtypes are strings such as "float32"."""

    name: ClassVar[str]
    math: ClassVar[SimpleNamespace]
    native_ops: ClassVar[type[NativeOps] | None] = None
    #: Whether `addresses` works, so that generated kernels can write to weights on the CPU.
    has_addresses: ClassVar[bool] = False
    #: Whether `after_update` broadcasts the weights, so that `param_sync_iter` has a meaning.
    broadcasts_weights: ClassVar[bool] = False

    # Tensors

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def dtype(self, tensor: Any) -> str: ...

    @abstractmethod
    def to_numpy(self, tensor: Any) -> np.ndarray:
        """A copy of the whole tensor. bfloat16 comes as float32."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, like: Any = None) -> Any:
        """A tensor with a copy of `array`, on the device of `like`."""

    @abstractmethod
    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Any:
        """A trainable weight with a copy of `array`."""

    @abstractmethod
    def cast(self, tensor: Any, dtype: str) -> Any:
        """`tensor` in `dtype`. It may be `tensor` itself."""

    @abstractmethod
    def assign(self, target: Any, value: Any) -> None:
        """Overwrite a weight or a slot in place, with a tensor of its shape and dtype."""

    def version(self) -> str:
        """The framework's version."""
        return "unknown"

    def unwrap(self, tensor: Any) -> Any:
        """The object that identifies a weight, for what a user passed."""
        return tensor

    def shape(self, tensor: Any) -> tuple[Any, ...]:
        """A size that a gradient does not know, in a graph or when sparse, is None."""
        return tuple(tensor.shape)

    def device(self, tensor: Any) -> str:
        return "cpu"

    def widest_dtype(self, like: Any) -> str:
        """The dtype of norms on the device of `like`."""
        return "float64"

    def read(self, tensor: Any) -> Any:
        """The value of a weight or a slot, to compute with."""
        return tensor

    def copy(self, tensor: Any) -> Any:
        return tensor * 1

    def write(self, target: Any, array: np.ndarray) -> None:
        """Overwrite a weight, a buffer or a slot with an array of its shape."""
        with self.updating():
            self.assign(target, self.cast(self.from_numpy(array, target), self.dtype(target)))

    def full_like(self, weight: Any, value: float, dtype: str) -> Any:
        """A new slot, with the shape, device and memory order of `weight`."""
        return self.from_numpy(np.full(self.shape(weight), value, dtype), weight)

    def scalar(self, value: Any, dtype: str, like: Any) -> Any:
        """A number or a tensor, as a tensor of `dtype` that combines with `like`."""
        if self.is_tensor(value):
            return self.cast(value, dtype)
        return self.from_numpy(np.array(value, dtype), like)

    def round_to(self, tensor: Any, dtype: str) -> Any:
        """A float32 tensor, with its values rounded to those that `dtype` has."""
        return self.cast(self.cast(tensor, dtype), "float32")

    def updating(self) -> AbstractContextManager[Any]:
        """The context of every update: no gradient is recorded in it."""
        return nullcontext()

    # Weights

    def is_trainable(self, tensor: Any) -> bool:
        """Whether `tensor` is a weight, and is not frozen."""
        return True

    def weight_fault(self, tensor: Any) -> str | None:
        """Why `tensor` cannot be updated in place, as in "is read-only"."""
        return None

    def gradient_fault(self, grad: Any, weight: Any) -> str | None:
        """Why `grad` does not suit `weight`, beyond its shape and dtype."""
        if self.device(grad) != self.device(weight):
            return f"is on {self.device(grad)}, but the weight is on {self.device(weight)}"
        return None

    def fingerprint(self, weights: Sequence[Any], grads: Sequence[Any]) -> Any:
        """A value that changes whenever one of the checks or choices made for these pairs might.

        It is taken on every step. With `has_addresses` it must cover the weights' addresses and
        every tensor's memory order.
        """
        tensors = [*weights, *grads]
        return (
            [(self.shape(each), self.dtype(each), self.device(each)) for each in tensors],
            list(map(self.is_trainable, weights)),
            list(map(self.is_sparse, grads)),
        )

    def watch(
        self, weights: Sequence[Any], grads: Sequence[Any]
    ) -> Callable[[Sequence[Any]], bool]:
        """A test of whether the weights, with later gradients, still have this fingerprint."""
        expected = self.fingerprint(weights, grads)
        return lambda later: self.fingerprint(weights, later) == expected

    def is_model(self, value: Any) -> bool:
        return False

    def describe(self, model: Any) -> list[ModelTensor]:
        raise TypeError(f"{self.name} has no models: pass a list or a dict of weights")

    # Memory

    def irregularity(self, weight: Any) -> str | None:
        """Why `weight` is not one plain block of memory, as in "the weight has gaps"."""
        return None

    def align(self, tensor: Any, weight: Any) -> Any:
        """`tensor` itself if it has the device and memory order of `weight`, else such a copy."""
        return tensor

    def addresses(self, tensors: Sequence[Any]) -> list[int]:
        """Where each tensor starts. No queued operation may still be using its memory."""
        raise NotImplementedError

    def extent(self, tensor: Any) -> tuple[int, int] | None:
        """The first and past-the-last address of a tensor, or None if they are not known."""
        return None

    def mark_written(self, weights: Sequence[Any]) -> None:
        """Tell autograd that the weights' memory was written behind its back."""
        return

    def thread_count(self) -> int:
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if wanted.isdigit():
            return max(1, int(wanted))
        return (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )

    # Sparse gradients

    def is_sparse(self, grad: Any) -> bool:
        return False

    def rows(self, grad: Any) -> Rows:
        """A sparse gradient, with the values of repeated rows summed."""
        raise NotImplementedError

    def take_rows(self, tensor: Any, indices: Any) -> Any:
        return tensor[indices]

    def put_rows(self, target: Any, indices: Any, values: Any) -> None:
        target[indices] = values

    def densify(self, grad: Any, weight: Any) -> Any:
        """A sparse gradient as a dense one."""
        raise NotImplementedError

    # Gradients

    def recording(self) -> AbstractContextManager[Any]:
        """The context in which a loss must be computed to be differentiated later."""
        return nullcontext()

    def gradients_enabled(self) -> AbstractContextManager[Any]:
        """The context of a closure."""
        return self.recording()

    def gradients(
        self,
        loss: Any,
        weights: Sequence[Any],
        scale: Any = None,
        totals: Sequence[Any] | None = None,
    ) -> tuple[Any, list[Any]]:
        """The loss, and the gradient of `loss * scale` for each trainable weight; None if unused.

        `loss` is a tensor or a function that returns one: pass the tensor to `check_loss`.
        `totals` are earlier gradients or Nones, to add the new ones to; they may be overwritten.
        A loss that reaches no weight gives only Nones, and leaves `totals` as they are.
        """
        raise RuntimeError(
            f"the {self.name} backend cannot differentiate. "
            "Compute the gradients yourself and pass them to apply_gradients()."
        )

    def check_loss(self, loss: Any) -> Any:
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

    def add_gradients(self, a: Any, b: Any) -> Any:
        return a + b

    def added_to(self, totals: Sequence[Any] | None, grads: Sequence[Any]) -> list[Any]:
        """`grads` added to `totals`, as `gradients` returns them."""
        if totals is None or all(grad is None for grad in grads):
            return list(grads)
        return [
            b if a is None else a if b is None else self.add_gradients(a, b)
            for a, b in zip(totals, grads)
        ]

    def unscale(self, grad: Any, scale: Any, dtype: str) -> Any:
        """A dense or sparse gradient divided by `scale`, computed and returned in `dtype`."""
        return self.cast(grad, dtype) / self.scalar(scale, dtype, grad)

    def edit_grad_attributes(
        self, hook: Callable[[], None], weights: Sequence[Any], grads: Sequence[Any]
    ) -> list[Any]:
        """What `hook` leaves in `.grad` of the weights, when it finds copies of `grads` there."""
        raise TypeError(
            f"{self.name} weights have no .grad for a bare grad_clip function to edit. "
            "Use tlx_optim.GradClip(fn), where fn takes and returns a list of gradients."
        )

    # Norms

    def norm(self, tensor: Any, order: float = 2) -> Any:
        """The 1-, 2- or infinity-norm, in the widest dtype, with no overflow on the way."""
        ops, wide = self.math, self.widest_dtype(tensor)
        if 0 in self.shape(tensor):
            return self.scalar(0.0, wide, tensor)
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
        unit = ops.minimum(ops.maximum(peak, one), largest)
        x = x / unit
        return unit * ops.sqrt(ops.sum(x * x))

    def global_norm(self, tensors: Sequence[Any], order: float) -> Any:
        """The norm of all the tensors together, on the device of the first."""
        return self.norm(self.math.stack([self.norm(tensor, order) for tensor in tensors]), order)

    # Kernels

    def preference(self, case: Case) -> Sequence[str]:
        """The paths that `kernel="auto"` tries, fastest first."""
        return PATHS

    def held_back(self, case: Case) -> dict[str, str]:
        """Why `preference` leaves out a path that could serve, for `explain()`."""
        return {}

    def generated_kernel(self, case: Case) -> Offer:
        if not self.has_addresses:
            raise Unavailable(f"{self.name} does not expose the memory of its tensors")
        if case.device != "cpu":
            raise Unavailable(f"there is no generator for {self.name} on {case.device}")
        if case.irregularity:
            raise Unavailable(case.irregularity)
        try:
            from tlx_optim.kernels.cpu import kernel
        except ImportError as error:
            raise Unavailable(f"Numba cannot be imported ({error}): pip install numba") from error
        return kernel.offer(self)

    def native_kernel(self, case: Case) -> Offer:
        if self.native_ops is None:
            raise Unavailable(f"{self.name} has no optimizer kernels")
        return native_offer(self, self.native_ops, case)

    def ops_kernel(self, case: Case) -> Offer:
        return Offer(f"{self.name} operations", lambda job: OpsKernel(self, job))

    def execute(
        self, code: Code, columns: Sequence[Sequence[Any]], scalars: Sequence[Any], global_norm: Any
    ) -> list[Any]:
        """Run `code` in ordinary operations, as `interpreter.execute` does."""
        return interpreter.execute(self, code, columns, scalars, global_norm)

    # Replicas

    def reduce(self, grads: list[Any], weights: Sequence[Any]) -> list[Any]:
        """Combine gradients across replicas, where the backward pass has not; else `grads`."""
        return grads

    def may_hold_back_gradients(self, weights: Sequence[Any]) -> bool:
        """Whether a backward pass may give no gradients now, and add them to a later one's."""
        return False

    def replica(self) -> Hashable | None:
        """Which replica is running, where several share this process and so one optimizer."""
        return None

    def once_for_replicas(self, action: Callable[[], None]) -> None:
        """Wait for every `replica` to get here, and run the first one's `action` outside them."""
        action()

    def after_update(self, weights: Sequence[Any], iterations: int, sync_iter: int | None) -> None:
        """Called after each eager update. `sync_iter` is the optimizer's `param_sync_iter`."""
        return

    def is_chief(self) -> bool:
        return True

    def barrier(self) -> None:
        return

    # Compiled steps

    def trace(self) -> Hashable | None:
        """What identifies the graph (and replica) being traced; None while running eagerly."""
        return None

    def graph_ops(self) -> Backend:
        """The backend whose operations go into the graph being traced, if there is one."""
        return self

    def outside_graph(self, weight: Any) -> Any:
        """The weight itself, where the graph being traced holds a stand-in for it."""
        return weight

    def call_hook(self, hook: Callable[[list[Any]], Any], grads: list[Any]) -> Any:
        """Run a user's `GradClip`."""
        return hook(grads)

    def eagerly(self, action: Callable[[], T]) -> T:
        """Run `action` now and once, outside the graph being traced."""
        return action()

    def at_trace_end(self, check: Callable[[], None]) -> None:
        """Call `check` when the graph being traced is complete."""
        return

    def variable(self, array: np.ndarray, like: Any) -> Any:
        """A tensor that compiled graphs read afresh on every call, and may `assign`."""
        return self.from_numpy(array, like)
