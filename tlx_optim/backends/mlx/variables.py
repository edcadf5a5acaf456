"""MLX replaces a model's arrays, in `Module.update` and after each call of `mx.compile`.

So a parameter or a slot is the place that holds an array, and not the array. A bare array is a
weight too, which changes in place.
"""

from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
from mlx import nn

from tlx_optim.common.aliases import Tensor


class Entry:
    """The array under one key of a dict or a list. A slot has a list of its own."""

    def __init__(self, container: Any, key: str | int = 0) -> None:
        self.container, self.key = container, key

    def __mlx_array__(self) -> Tensor:
        return self.container[self.key]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.container[self.key].shape

    @property
    def dtype(self) -> mx.Dtype:
        return self.container[self.key].dtype


class ModuleEntry(Entry):
    """A parameter of `module`, which calls it `name`. Each has one such object at a time."""

    #: The whole model, in which a forward pass may also replace running statistics.
    model: nn.Module | None = None

    def __init__(self, container: Any, key: str | int, module: nn.Module, name: str) -> None:
        super().__init__(container, key)
        self.module, self.name = module, name

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _entries[id(self.container), self.key] = self

    @property
    def is_trainable(self) -> bool:
        module, attribute = self.module, self.name.partition(".")[0]
        allows = module.trainable_parameter_filter
        return allows(module, self.name, module) and allows(module, attribute, module)


_entries: "WeakValueDictionary[tuple[int, str | int], ModuleEntry]" = WeakValueDictionary()


def module_entry(container: Any, key: str | int, module: nn.Module, name: str) -> ModuleEntry:
    return _entries.setdefault((id(container), key), ModuleEntry(container, key, module, name))


def value_of(tensor: Tensor) -> Tensor:
    return tensor.container[tensor.key] if isinstance(tensor, Entry) else tensor


def set_value(target: Tensor, array: Tensor) -> None:
    if isinstance(target, Entry):
        target.container[target.key] = array
    else:
        target[...] = array


def copy_of(tensor: Tensor) -> Tensor:
    """The value that `tensor` has now. It shares the memory, which MLX does not overwrite."""
    return mx.array(value_of(tensor))


def is_traced(arrays: object) -> bool:
    """Whether a transformation such as `mx.compile` is tracing any of them. If not, they start."""
    try:
        mx.async_eval(arrays)
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return True
    return False
