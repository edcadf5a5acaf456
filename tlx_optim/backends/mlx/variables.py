"""MLX replaces a model's arrays, in `Module.update` and after each call of `mx.compile`.

So a parameter or a slot is the entry that holds an array, and not the array. A bare array is a
weight too, and changes in place. One that was taken out of a model stands for its entry.
"""

import copy
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from tlx_optim.backends.mlx import private
from tlx_optim.common.aliases import Param, Params, Tensor, Weight
from tlx_optim.layers.roles import dotted


class ArrayEntry:
    """The array under one key of a dict or a list. A slot starts in a list of its own."""

    def __init__(self, container: Any, key: str | int = 0) -> None:
        self.container, self.key = container, key

    def get(self) -> Tensor:
        return self.container[self.key]

    def set(self, array: Tensor) -> None:
        self.container[self.key] = array

    def move_to(self, container: dict[str, Tensor], key: str) -> None:
        container[key] = self.container[self.key]
        self.container, self.key = container, key

    def __mlx_array__(self) -> Tensor:
        return self.get()

    shape = property(lambda self: self.get().shape)
    dtype = property(lambda self: self.get().dtype)


class WideEntry(ArrayEntry):
    """Holds float64 as pairs of uint32, since MLX cannot save float64."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__([None])
        self.write(array)

    def to_numpy(self) -> np.ndarray:
        """In NumPy, since an operation of MLX's would wait for the step before it."""
        return np.array(super().get()).view(np.float64)[..., 0]

    def write(self, array: np.ndarray) -> None:
        super().set(mx.array(np.array(array, np.float64)[..., None].view(np.uint32)))

    def get(self) -> Tensor:
        return super().get().view(mx.float64).squeeze(-1)

    def set(self, array: Tensor) -> None:
        super().set(array[..., None].view(mx.uint32))


class ModuleEntry(ArrayEntry):
    """An array of `module`, which calls it `name`. Each has one such object at a time."""

    def __init__(self, container: Any, key: str | int, module: nn.Module, name: str) -> None:
        super().__init__(container, key)
        self.module, self.name = module, name
        #: The whole model if it is known. A forward pass may replace its running statistics.
        self.model = module
        self._names = name, name.partition(".")[0]  # A list can be frozen as a whole too.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _entries[id(self.container), self.key] = self

    def set(self, array: Tensor) -> None:
        if id(self.container[self.key]) in _origins:  # The user holds it as the weight.
            self.container[self.key][()] = array
        else:
            self.container[self.key] = array

    @property
    def is_trainable(self) -> bool:
        return private.frozen_names(self.module).isdisjoint(self._names)


_entries = weakref.WeakValueDictionary[tuple[int, str | int], ModuleEntry]()
#: A module, and the name of one of its arrays.
_Origin = tuple[weakref.ref[nn.Module], str]
#: By their ids: the bare arrays that were given as weights, and those that `load` has replaced.
_origins: dict[int, _Origin | None] = {}
_replaced: dict[int, _Origin] = {}


def members(container: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the (name, container, key) of a module's items, also of private ones."""
    for key in container if isinstance(container, dict) else range(len(container)):
        name, member = dotted(prefix, str(key)), container[key]
        if isinstance(member, dict | list) and not isinstance(member, nn.Module):
            yield from members(member, name)
        else:
            yield name, container, key


def entries_of(module: nn.Module) -> Iterator[ModuleEntry]:
    for name, container, key in members(module):
        if isinstance(container[key], mx.array):
            entry = ModuleEntry(container, key, module, name)
            yield _entries.setdefault((id(container), key), entry)


def find_origins(params: Params) -> None:
    """Notes which module holds each new bare array. An array does not know that itself."""
    new = {id(x): x for x in params if isinstance(x, mx.array) and id(x) not in _origins}
    if not new:
        return
    found = {id(entry.get()): entry for entry in _entries.values()}
    if new.keys() - found:
        modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
        found = {id(entry.get()): entry for x in modules for entry in entries_of(x)} | found
    for key, array in new.items():
        _note(_origins, array, _origin_of(found[key]) if key in found else _replaced.get(key))


def note_replaced(entry: ModuleEntry) -> None:
    """A user may have taken the weights out of a model before loading it."""
    _note(_replaced, entry.get(), _origin_of(entry))


def _origin_of(entry: ModuleEntry) -> _Origin:
    return weakref.ref(entry.module), entry.name


def _note(notes: dict[int, Any], array: Tensor, origin: _Origin | None) -> None:
    if id(array) not in notes:
        notes[id(array)] = origin
        weakref.finalize(array, notes.pop, id(array))


def unwrap(tensor: Param) -> Weight:
    origin = _origins.get(id(tensor))
    if origin is None or (module := origin[0]()) is None:
        return tensor
    return next((entry for entry in entries_of(module) if entry.name == origin[1]), tensor)


def is_known_weight(value: object) -> bool:
    return isinstance(value, ModuleEntry) or id(value) in _origins


def value_of(tensor: Tensor) -> Tensor:
    return tensor.get() if isinstance(tensor, ArrayEntry) else tensor


def set_value(target: Tensor, array: Tensor) -> None:
    if isinstance(target, ArrayEntry):
        target.set(array)
    else:
        target[()] = array  # `[...]` may add a lazy reshape.


def copy_of(tensor: Tensor) -> Tensor:
    """The value that `tensor` has now. It shares the memory, which MLX does not overwrite."""
    return copy.copy(value_of(tensor))


def is_traced(arrays: object) -> bool:
    """Whether a transformation such as `mx.compile` is tracing any of them.

    If not, MLX starts to compute them. Until then, only the thread that made an array can use it.
    """
    try:
        mx.async_eval(arrays)
    except (RuntimeError, ValueError) as error:
        # The second is for what a gradient inside `mx.compile` has been computed from.
        if "transformation" not in str(error) and "without a primitive" not in str(error):
            raise
        return True
    return False
