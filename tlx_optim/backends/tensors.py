"""The base of a backend: seven methods that it must define, and some that it may."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from tlx_optim.aliases import Param, Tensor, Weight

_MATH = ("sqrt", "abs", "maximum", "minimum", "where", "sum", "max", "stack")


def math_of(module: Any, **overrides: Callable[..., Any]) -> SimpleNamespace:
    """A backend's `math`: the functions of `module` that have NumPy's names and meanings.

    `maximum` and `minimum` must pass a NaN on from either side. `floor` and `cos` are optional:
    only a schedule that is given a tensor needs them, and small slots need `floor`.
    """
    names = [*_MATH, *(n for n in ("floor", "cos") if n in overrides or hasattr(module, n))]
    return SimpleNamespace(**{name: overrides.get(name) or getattr(module, name) for name in names})


def unwrap_keras(tensor: Param) -> Weight:
    """A Keras 3 variable stands for a variable of the framework that Keras runs on."""
    is_keras = type(tensor).__module__.startswith("keras.")
    return getattr(tensor, "value", tensor) if is_keras else tensor


class Tensors(ABC):
    """One framework's tensors. The defaults are right for eager tensors with NumPy's operators.

    Dtypes are strings such as "float32".
    """

    name: ClassVar[str]
    math: ClassVar[SimpleNamespace]
    tracer: Any

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """A copy of the whole tensor. bfloat16 comes as float32."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, like: Tensor = None) -> Tensor:
        """A tensor with a copy of `array`, on the device of `like`."""

    @abstractmethod
    def new_weight(self, array: np.ndarray, dtype: str | None = None) -> Weight:
        """A trainable weight with a copy of `array`."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """`tensor` in `dtype`. It may be `tensor` itself."""

    @abstractmethod
    def assign(self, target: Tensor, value: Tensor) -> None:
        """Overwrite a weight or a slot in place, with a tensor of its shape and dtype."""

    def version(self) -> str:
        """The framework's version."""
        return "unknown"

    def unwrap(self, tensor: Param) -> Weight:
        return tensor

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        """A size that a gradient does not know, in a graph or when sparse, is None."""
        return tuple(tensor.shape)

    def device(self, tensor: Tensor) -> str:
        return "cpu"

    def widest_dtype(self, like: Tensor) -> str:
        """The dtype of norms on the device of `like`."""
        return "float64"

    def is_trainable(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a weight, and is not frozen."""
        return True

    def read(self, tensor: Tensor) -> Tensor:
        """The value of a weight or a slot, to compute with."""
        return tensor

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor * 1

    def write(self, target: Tensor, array: np.ndarray) -> None:
        """Overwrite a weight, a buffer or a slot with an array of its shape."""
        with self.updating():
            self.assign(target, self.cast(self.from_numpy(array, target), self.dtype(target)))

    def full_like(self, weight: Weight, value: float, dtype: str) -> Tensor:
        """A new slot, with the shape, device and memory order of `weight`."""
        return self.from_numpy(np.full(self.shape(weight), value, dtype), weight)

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Weight) -> Tensor:
        """A new slot of another shape, whole on every rank, on the device of `like`."""
        return self.tracer.variable(np.full(shape, value, dtype), like)

    def scalar(self, value: Any, dtype: str, like: Tensor) -> Tensor:
        """A number or a tensor, as a tensor of `dtype` that combines with `like`."""
        if self.is_tensor(value):
            return self.cast(value, dtype)
        return self.from_numpy(np.array(value, dtype), like)

    def multiples(self, count: int, factor: int, modulus: int, like: Tensor) -> Tensor:
        """The vector of i * factor % modulus for each i below `count`, in the dtype of `like`."""
        return self.from_numpy((np.arange(count) * factor % modulus).astype(self.dtype(like)), like)

    def for_users(self, tensor: Tensor) -> Tensor:
        """`tensor` in a dtype that code outside `updating` can compute with."""
        return tensor

    def round_to(self, tensor: Tensor, dtype: str) -> Tensor:
        """A float32 tensor, with its values rounded to those that `dtype` has."""
        return self.cast(self.cast(tensor, dtype), "float32")

    def updating(self) -> AbstractContextManager[Any]:
        """The context of every update: no gradient is recorded in it."""
        return nullcontext()
