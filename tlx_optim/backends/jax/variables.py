"""JAX's arrays never change, so a weight or a slot is a variable that holds one.

That is a variable of Flax, of Keras, or of one of the classes here. A new value goes on the
devices, and in the shards, of the one that it replaces.
"""

import sys
from collections.abc import MutableMapping, MutableSequence, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Sharding
from numpy.typing import DTypeLike

from tlx_optim.backends.jax import traces
from tlx_optim.common.aliases import Tensor, Weight
from tlx_optim.interface.registry import packages_of

_WITH_KERAS = (
    "during an epoch on JAX, Keras holds the weights and the optimizer's state outside their "
    "variables. In a callback, use self.model first: that brings them back."
)


class Variable:
    """Holds an array that can be replaced.

    Once it goes in and out of compiled steps, it keeps the array in its `home`: a variable of Flax
    or Keras, which those know how to pass. One of Flax's may hold the arrays of several.
    """

    _index: int | None = None

    def __init__(self, array: Tensor) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._array, self.home = array, None

    def __jax_array__(self) -> Tensor:
        return self.get()

    def __getitem__(self, index: Any) -> Tensor:
        return self.get()[index]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_array": self.stored(), "home": None}

    def get(self) -> Tensor:
        return self.stored()

    def set(self, array: Tensor) -> None:
        if self.home is None:
            self._array = array
        elif self._index is None:
            set_value(self.home, array)
        else:
            home = _here(self.home)
            arrays = home.get_raw_value()
            home.set_raw_value((*arrays[: self._index], array, *arrays[self._index + 1 :]))

    def stored(self) -> Tensor:
        if self.home is None:
            return self._array
        if self._index is None:
            return value_of(self.home)
        return _here(self.home).get_raw_value()[self._index]

    def move_to(self, home: Weight, index: int | None = None) -> None:
        self._array, self.home, self._index = None, home, index


class WideVariable(Variable):
    """Holds float64 as bits, since a function that is compiled without x64 would round it."""

    def __init__(self, array: np.ndarray, sharding: Sharding | None) -> None:
        super().__init__(jax.device_put(bits_of(array), sharding))
        self.shape, self.dtype = array.shape, array.dtype

    def get(self) -> Tensor:
        return from_bits(self.stored(), self.dtype)

    def set(self, array: Tensor) -> None:
        bits = bits_of(array)
        is_traced = isinstance(bits, jax.core.Tracer)
        super().set(bits if is_traced else jax.device_put(bits, sharding_of(self)))


class Place(Variable):
    """A leaf of a user's tree."""

    def __init__(self, array: Tensor, container: Any, key: Any) -> None:
        super().__init__(array)
        self.container, self._key = container, key

    @property
    def is_writable(self) -> bool:
        return isinstance(self.container, MutableMapping | MutableSequence)

    def set(self, array: Tensor) -> None:
        old, self._array = self.container[self._key], array
        is_boxed = hasattr(old, "replace_boxed")
        self.container[self._key] = old.replace_boxed(array) if is_boxed else array


def bits_of(array: Tensor) -> Tensor:
    if isinstance(array, np.ndarray):
        pairs = np.array(array)[..., None].view(np.uint32)
        return pairs if array.itemsize == 8 else pairs[..., 0]
    with jax.enable_x64(True):
        return jax.lax.bitcast_convert_type(array, np.uint32)


def from_bits(bits: Tensor, dtype: DTypeLike) -> Tensor:
    with jax.enable_x64(True):
        return jax.lax.bitcast_convert_type(bits, dtype)


def host_from_bits(bits: Tensor, dtype: Any) -> np.ndarray:
    values = np.array(bits).view(dtype)
    return values[..., 0] if values.itemsize == 8 else values


def is_of_keras(value: object) -> bool:
    return "keras" in packages_of(value) and hasattr(value, "assign")


def is_of_flax(value: object) -> bool:
    return "flax" in packages_of(value) and hasattr(type(value), "get_raw_value")


def is_variable(value: object) -> bool:
    return isinstance(value, Variable) or is_of_flax(value) or is_of_keras(value)


def is_trainable(tensor: Tensor) -> bool:
    if is_of_flax(tensor):
        return not (isinstance(tensor, sys.modules["flax.nnx"].BatchStat) or is_transient(tensor))
    return tensor.trainable if is_of_keras(tensor) else not isinstance(tensor, jax.Array)


def traits_of(weights: Sequence[Weight]) -> list[object]:
    """What can change of each weight, all of one library: its dtype, and whether it is trained."""
    if is_of_flax(weights[0]):  # Its class says whether it is trained, and `dtype` is slow.
        return [x.get_raw_value().dtype for x in weights]
    return [(x.dtype, is_trainable(x)) for x in weights]


def is_transient(variable: Weight) -> bool:
    """Whether it is a Flax variable that a model has not learnt, such as a cache or a seed."""
    if not is_of_flax(variable):
        return False
    nnx = sys.modules["flax.nnx"]
    kinds = nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation, nnx.OptState
    return isinstance(variable, kinds)


def value_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Variable):
        return tensor.get()
    if is_of_keras(tensor):
        if _is_with_keras(tensor):
            raise RuntimeError(_WITH_KERAS)
        return tensor.value
    return _here(tensor).get_value() if is_of_flax(tensor) else tensor


def set_value(variable: Tensor, array: Tensor) -> None:
    if isinstance(variable, Variable):
        variable.set(array)
    elif is_of_keras(variable):
        if _is_with_keras(variable):
            raise RuntimeError(_WITH_KERAS)
        variable.assign(array)
    else:
        _here(variable).set_value(array)


def is_carried(variable: Tensor) -> bool:
    """Whether the graph being traced returns what is assigned to `variable`."""
    home = variable.home if isinstance(variable, Variable) else variable
    if is_of_keras(home):
        scope = traces.keras_scope()
        return bool(scope) and scope.get_current_value(home) is not None
    frame = traces.frames.now()
    return frame is not None and id(home) in frame.inner


def has_value(tensor: Tensor) -> bool:
    home = tensor.home if isinstance(tensor, Variable) else tensor
    return not (is_of_keras(home) and _is_with_keras(home))


def sharding_of(tensor: Tensor) -> Sharding | None:
    """The sharding of `tensor`; None if JAX may place it freely, or while it is traced."""
    if not has_value(tensor):
        return None
    array = tensor.stored() if isinstance(tensor, Variable) else value_of(tensor)
    if isinstance(array, jax.ShapeDtypeStruct):
        sharding = array.sharding
        return None if isinstance(getattr(sharding, "mesh", None), AbstractMesh) else sharding
    is_placed = not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False)
    return array.sharding if is_placed else None


def whole_beside(tensor: Tensor) -> Sharding | None:
    """The sharding of an array that is whole on each device of `tensor`."""
    sharding = None if tensor is None else sharding_of(tensor)
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=jax.P())
    return sharding


def _here(variable: Weight) -> Weight:
    """Flax's copy of `variable` in the transformation that is running, or else `variable`."""
    frame = traces.frames.now()
    return frame.inner.get(id(variable), variable) if frame else variable


def _is_with_keras(variable: Weight) -> bool:
    """Whether Keras's trainer has taken the value out of `variable`."""
    scope = traces.keras_scope()
    if scope and scope.get_current_value(variable) is not None:
        return False
    return traces.keras_private().has_no_value(variable)


def is_explicit(tensor: Tensor) -> bool:
    """Whether its sharding is part of its type, so that no operation may leave that open."""
    return any(jax.typeof(tensor).sharding.spec)


def gathered(tensor: Tensor) -> Tensor:
    if not is_explicit(tensor):
        return tensor
    return jax.reshard(tensor, jax.typeof(tensor).sharding.update(spec=jax.P()))


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`jnp.where`, where `a` may be whole on each device while `b` is sharded."""
    if isinstance(b, jax.core.Tracer) and is_explicit(b) and jnp.shape(a) == b.shape:
        a = jax.reshard(a, jax.typeof(b).sharding)
    return jnp.where(condition, a, b)


def sharded_as(new: Tensor, old: Tensor) -> Tensor:
    if not isinstance(new, jax.core.Tracer):
        is_placed = isinstance(old, jax.Array) and sharding_of(old) is not None
        if is_placed and new.sharding != old.sharding:
            return jax.device_put(new, old.sharding)
        return new
    sharding = jax.typeof(old).sharding
    if sharding.mesh.explicit_axes:
        new = jax.reshard(new, sharding)
    if sharding.mesh.auto_axes and sharding.mesh.size > 1 and new.ndim:
        # XLA gives an operation's operands one sharding, and only then drops this one.
        new = jnp.where(True, new, old.astype(new.dtype))
    return new
