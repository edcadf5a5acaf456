"""Makes a model that holds or computes in half precision a float32 model, for a while.

The model's own tensors are never converted. Its layers get float32 stand-ins, and afterwards get
back what they held, so ties, gradients and an optimizer's plans are not touched.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any

from tlx_optim.common.aliases import Param, Tensor
from tlx_optim.interface.models import HALF, Models, keep_attributes
from tlx_optim.layers.layer_settings import Layer

#: How deep in lists and dicts a layer's tensors are looked for.
_DEPTH = 3
#: Takes the name of an attribute and a value in it, and returns that value or another.
_Change = Callable[[str, Any], Any]


def widen(models: Models, model: Layer, undo: ExitStack) -> dict[int, Param]:
    """Makes `model` compute in float32 until `undo` closes.

    Returns:
        The stand-in of each tensor by the tensor's id, or nothing if the model keeps its tensors.
    """
    layers = list({id(x): x for x in models.layers_to_widen(model)}.values())
    if not all(map(models.can_widen, layers)):
        return {}
    is_half, stand_ins = _has_half(models, layers), {}
    if is_half:
        stand_ins = _give_stand_ins(models, layers, undo)
    if is_half or models.has_autocast:
        undo.enter_context(models.without_autocast())
        undo.enter_context(models.wrapping_calls(layers, partial(_in_float32, models)))
    return stand_ins


def _has_half(models: Models, layers: list[Layer]) -> bool:
    found = []

    def look(name: str, value: Any) -> Any:
        is_setting = models.widened(name, value) is not value
        if is_setting or models.dtype_held(value) in HALF or _widened_fields(models, value):
            found.append(name)
        return value

    for layer in layers:
        for name, value in vars(layer).items():
            _changed(name, value, look)
    return bool(found)


def _give_stand_ins(models: Models, layers: list[Layer], undo: ExitStack) -> dict[int, Param]:
    """Tensors that are not in half precision get one too, so that no write outlasts `undo`."""
    stand_ins: dict[int, Param] = {}

    def change(name: str, value: Any) -> Any:
        if dtype := models.dtype_held(value):
            if id(value) not in stand_ins:
                wide = "float32" if dtype in HALF else dtype
                stand_ins[id(value)] = models.stand_in(value, wide, undo)
            return stand_ins[id(value)]
        widened = models.widened(name, value)
        if widened is value and (fields := _widened_fields(models, value)):
            keep_attributes(value, undo)
            value.__dict__.update(fields)
        return widened

    for layer in layers:
        keep_attributes(layer, undo)
        layer.__dict__.update({name: _changed(name, x, change) for name, x in vars(layer).items()})
    for layer in layers:
        models.refresh(layer)
    return stand_ins


def _widened_fields(models: Models, value: object) -> dict[str, object]:
    """Returns float32 for each half dtype in an object that a layer holds, such as a config."""
    if isinstance(value, type | ModuleType) or models.is_model(value):
        return {}
    fields = [x for x in getattr(value, "__dict__", {}).items() if "dtype" in str(x[0])]
    return {name: wide for name, x in fields if (wide := models.widened(name, x)) is not x}


def _in_float32(models: Models, call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def cast(_: str, value: Any) -> Any:
        is_half = models.dtype_held(value) in HALF
        return models.backend.cast(models.backend.unwrap(value), "float32") if is_half else value

    @wraps(call)
    def in_float32(*args: object, **kwargs: object) -> Tensor:
        with models.without_autocast():
            return call(*_changed("", args, cast), **_changed("", kwargs, cast))

    return in_float32


def _changed(name: str, value: Any, change: _Change, depth: int = _DEPTH) -> Any:
    """Applies `change` to all that `value` holds. A container is copied if any of that changes."""
    if value is None or type(value) in (bool, int, float):
        return value
    if not isinstance(value, dict | list | tuple):
        return change(name, value)
    if not (depth and len(value)):
        return value
    keys = value if isinstance(value, dict) else getattr(value, "_fields", [name] * len(value))
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_changed(str(key), item, change, depth - 1) for key, item in zip(keys, old)]
    if all(a is b for a, b in zip(old, new)):
        return value
    if isinstance(value, dict):
        # A framework's own subclass would track what is put into it.
        result: dict[Any, Any] = (
            copy.copy(value) if isinstance(value, OrderedDict | defaultdict) else {}
        )
        for key, item in zip(keys, new):
            result[key] = item
        return result
    if hasattr(value, "_fields"):
        return type(value)(*new)
    return new if isinstance(value, list) else tuple(new)
