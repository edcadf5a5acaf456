"""The base of a backend: seven methods that it must define, and some that it may."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from tlx_optim.common.aliases import Param, Tensor, Weight

_MATH = ("sqrt", "abs", "maximum", "minimum", "where", "sum", "max", "stack")


def math_of(module: Any, **overrides: Callable[..., Any]) -> SimpleNamespace:
    """Make a backend's `math`: the functions with NumPy's names and meanings.

    They are `sqrt`, `abs`, `maximum`, `minimum`, `where`, `sum`, `max` and `stack`. `maximum` and
    `minimum` must pass a NaN on from either side. `floor` and `cos` are optional: only a schedule
    that is given a tensor needs them, and small slots need `floor`.

    Args:
        module: What has them as attributes.
        **overrides: Those that `module` lacks, or has with another meaning, by name.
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
    def is_tensor(self, value: Any) -> bool:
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

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        """The sizes of `tensor`.

        A size that a gradient does not know, in a graph or when sparse, is None.
        """
        return tuple(tensor.shape)

    def device(self, tensor: Tensor) -> str:
        """The name of the device that `tensor` is on, such as "cpu"."""
        return "cpu"

    def widest_dtype(self, like: Tensor) -> str:
        """The dtype of norms on the device of `like`."""
        return "float64"

    def is_trainable(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a weight, and is not frozen."""
        return True

    def read(self, tensor: Tensor) -> Tensor:
        """The value of `tensor`, a weight or a slot, to compute with."""
        return tensor

    def copy(self, tensor: Tensor) -> Tensor:
        """The values of `tensor`, in memory of their own."""
        return tensor * 1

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
        return self.tracer.variable(np.full(shape, value, dtype), like)

    def scalar(self, value: Any, dtype: str, like: Tensor) -> Tensor:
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

    def updating(self) -> AbstractContextManager[Any]:
        """The context of every update: no gradient is recorded in it."""
        return nullcontext()
