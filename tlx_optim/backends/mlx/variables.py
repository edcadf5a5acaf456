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
from tlx_optim.common.aliases import Tensor, Weights
from tlx_optim.layers.roles import dotted


class Entry:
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


class WideEntry(Entry):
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


class ModuleEntry(Entry):
    """A parameter of `module`, which calls it `name`. Each has one such object at a time."""

    def __init__(self, container: Any, key: str | int, module: nn.Module, name: str) -> None:
        super().__init__(container, key)
        # A list of arrays can be frozen as a whole too.
        self.module, self._names = module, (name, name.partition(".")[0])
        #: The whole model if it is known. A forward pass may replace its running statistics.
        self.model = module

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _entries[id(self.container), self.key] = self

    @property
    def is_trainable(self) -> bool:
        return private.frozen_names(self.module).isdisjoint(self._names)


_entries = weakref.WeakValueDictionary[tuple[int, str | int], ModuleEntry]()
#: By the id of each bare weight: the module that it was taken from and its name there, or None.
_origins: dict[int, tuple[weakref.ref[nn.Module], str] | None] = {}


def members(container: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the (name, container, key) of all that `Module.parameters` looks at in one module."""
    for key in container if isinstance(container, dict) else range(len(container)):
        name, member = dotted(prefix, str(key)), container[key]
        if name.startswith("_"):
            continue
        if isinstance(member, dict | list) and not isinstance(member, nn.Module):
            yield from members(member, name)
        else:
            yield name, container, key


def module_entry(container: Any, key: str | int, module: nn.Module, name: str) -> ModuleEntry:
    return _entries.setdefault((id(container), key), ModuleEntry(container, key, module, name))


def find_origins(weights: Weights) -> set[int]:
    """Notes where new bare weights come from, unless earlier ones stand for the same entries.

    Returns the ids of such repeats.
    """
    new = {id(x): x for x in weights if isinstance(x, mx.array) and id(x) not in _origins}
    if not new:
        return set()
    taken = {(id(origin[0]()), origin[1]) for origin in list(_origins.values()) if origin}
    # An array does not know its module, so the process's objects are searched, once.
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    found = {id(held[key]): (x, name) for x in modules for name, held, key in members(x)}
    repeats = {key for key in new.keys() & found if (id(found[key][0]), found[key][1]) in taken}
    for key in new.keys() - repeats:
        _origins[key] = (weakref.ref(found[key][0]), found[key][1]) if key in found else None
        weakref.finalize(new[key], _origins.pop, key)
    return repeats


def is_known_weight(value: object) -> bool:
    return isinstance(value, ModuleEntry) or id(value) in _origins


def entry_of(tensor: Tensor) -> Entry | None:
    if isinstance(tensor, Entry):
        return tensor
    origin = _origins.get(id(tensor))
    if origin is None or (module := origin[0]()) is None:
        return None
    places = (place for name, *place in members(module) if name == origin[1])
    return next((module_entry(held, key, module, origin[1]) for held, key in places), None)


def value_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Entry):
        return tensor.get()
    entry = _origins.get(id(tensor)) and entry_of(tensor)
    return entry.get() if entry else tensor


def set_value(target: Tensor, array: Tensor) -> None:
    entry = entry_of(target)
    if entry and entry.get() is not target:
        entry.set(array)
    else:
        target[...] = array


def copy_of(tensor: Tensor) -> Tensor:
    """The value that `tensor` has now. It shares the memory, which MLX does not overwrite."""
    return copy.copy(value_of(tensor))


def is_traced(arrays: object) -> bool:
    """Whether a transformation such as `mx.compile` is tracing any of them.

    If not, MLX starts to compute them. Until then, only the thread that made an array can use it.
    """
    try:
        mx.async_eval(arrays)
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return True
    return False
