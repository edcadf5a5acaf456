"""MLX replaces a model's arrays, in `Module.update` and after each call of `mx.compile`.

So a parameter or a slot is the entry that holds an array, and not the array. A bare array is a
weight too, and changes in place. One that was taken out of a model only stands for its entry, and
keeps its old value, since other models may share it.
"""

import copy
import gc
import weakref
from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import compress
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from tlx_optim.backends.mlx import private
from tlx_optim.common.aliases import Param, Params, Tensor, Weight, Weights
from tlx_optim.layers.roles import dotted

PASS_THE_MODEL = "Pass the model in place of its arrays, as in params=model"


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

    @property
    def is_trainable(self) -> bool:
        return private.frozen_names(self.module).isdisjoint(self._names)


_entries = weakref.WeakValueDictionary[tuple[int, str | int], ModuleEntry]()
#: A module, and the name of one of its arrays.
_Origin = tuple[weakref.ref[nn.Module], str]
#: By their ids: the bare arrays that were given as weights, and those that `load` has replaced.
_origins: dict[int, _Origin | None] = {}
_replaced: dict[int, _Origin] = {}
_given = weakref.WeakKeyDictionary[ModuleEntry, weakref.ref[Tensor]]()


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
    holders = _holders(new) if new else {}
    if any(len(each) > 1 for each in holders.values()):
        holders.clear()
        gc.collect()  # One of the modules may be garbage.
        holders = _holders(new)
    for first, *others in holders.values():
        if others:
            raise ValueError(
                f"the array {first.name!r} of a {type(first.module).__name__} is held in several "
                f"places, so it does not show which weight is meant. {PASS_THE_MODEL}"
            )
    for key, array in new.items():
        _note(
            _origins, array, _origin_of(holders[key][0]) if key in holders else _replaced.get(key)
        )
    for (entry,) in holders.values():
        entry.set(copy_of(entry))  # What takes the model's arrays from now on gets other objects.


def _holders(arrays: Container[int]) -> dict[int, list[ModuleEntry]]:
    """Returns the entries that hold each array, by its id."""
    objects, found = gc.get_objects(), defaultdict(list)
    for module in compress(objects, map(nn.Module.__subclasscheck__, map(type, objects))):
        for entry in entries_of(module):
            if id(entry.get()) in arrays:
                found[id(entry.get())].append(entry)
    return found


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
    for entry in entries_of(module):
        if entry.name == origin[1]:
            _given[entry] = weakref.ref(tensor)
            return entry
    return tensor


def given_for(weights: Weights) -> list[Tensor]:
    """Returns the arrays that stand for some of these entries, and that the user still has."""
    arrays = (_given[x]() for x in weights if isinstance(x, ModuleEntry) and x in _given)
    return [array for array in arrays if array is not None]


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
