"""Make a weight's slots, and fit those that it has to what its rule needs now."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Tensor, Weight
from tlx_optim.interface.backend import Backend
from tlx_optim.ir.blocks import BLOCK, TOP_CODES, block_count
from tlx_optim.ir.packing import packed, unpacked
from tlx_optim.ir.slots import SCALES, StoredSlot, slots_of
from tlx_optim.rule import Rule


def fitted(
    backend: Backend,
    weight: Weight,
    rule: Rule,
    slots: Mapping[str, Tensor],
    loaded: Mapping[str, np.ndarray],
    what: str,
) -> dict[str, Tensor]:
    """Those of `slots` that suit are kept. A new one has their values, or those of `loaded`."""
    wanted = slots_of(rule, backend.dtype(weight), backend.shape(weight))
    result, recoded = {}, []
    for name, slot in wanted.items():
        if (old := slots.get(name)) is not None:
            resized = whole_shape(backend, old, name) != slot.shape and "was resized"
            if fault := resized or backend.weight_fault(old):
                raise ValueError(f"the slot {name!r} of {what} {fault}")
            if name + SCALES in wanted or backend.dtype(old) in TOP_CODES:
                _check_scales(backend, slots, name, what)
                if backend.dtype(old) != slot.dtype:
                    recoded.append(name)
        if name.removesuffix(SCALES) in recoded:
            old = None
        is_sharded = name.endswith(SCALES) and backend.is_sharded(weight)
        result[name] = (_sharded_scales if is_sharded else _fitted_one)(backend, weight, slot, old)
    for name in wanted:
        if name in recoded or (name in loaded and name not in slots):
            values = values_of(backend, slots, name) if name in recoded else loaded[name]
            for key, array in packed(name, values, wanted):
                backend.write(result[key], array)
    return result


def whole_shape(backend: Backend, tensor: Tensor, name: str) -> tuple[int, ...]:
    """The shape of a slot in a state dict. Scales are a vector there, and a matrix in shards."""
    shape = backend.shape(tensor)
    return (math.prod(shape),) if name.endswith(SCALES) else shape


def values_of(backend: Backend, slots: Mapping[str, Tensor], name: str) -> np.ndarray:
    return unpacked(backend.to_numpy(slots[name]), lambda: backend.to_numpy(slots[name + SCALES]))


def _check_scales(backend: Backend, slots: Mapping[str, Tensor], name: str, what: str) -> None:
    if backend.dtype(slots[name]) not in TOP_CODES:
        return
    shape, scales = (
        (block_count(int(np.prod(backend.shape(slots[name])))),),
        slots.get(name + SCALES),
    )
    if scales is None or whole_shape(backend, scales, SCALES) != shape:
        raise ValueError(f"the slot {name!r} of {what} has codes, but not a scale for each {BLOCK}")


def _fitted_one(backend: Backend, weight: Weight, slot: StoredSlot, old: Tensor | None) -> Tensor:
    if old is not None and _suits(backend, old, slot, weight):
        return old
    if slot.own_shape is None:
        new = backend.full_like(weight, slot.first_value, slot.dtype)
    else:
        new = backend.full(slot.shape, slot.first_value, slot.dtype, weight)
    if old is not None:
        backend.assign(new, backend.align(backend.cast(old, slot.dtype), new))
    return new


def _sharded_scales(backend: Backend, weight: Weight, slot: StoredSlot, old: Any) -> Tensor:
    is_sharded = old is not None and backend.is_sharded(old)
    if is_sharded and (backend.dtype(old), backend.device(old)) == (
        slot.dtype,
        backend.device(weight),
    ):
        return old
    whole = backend.full(slot.shape, slot.first_value, slot.dtype, weight)
    if old is not None and not is_sharded:
        backend.assign(whole, old)
    new = backend.sharded_scales(whole, weight)
    if is_sharded:
        backend.assign(new, old)
    return new


def _suits(backend: Backend, tensor: Tensor, slot: StoredSlot, weight: Weight) -> bool:
    if backend.dtype(tensor) != slot.dtype:
        return False
    if slot.own_shape is None:
        return backend.align(tensor, weight) is tensor
    is_plain = not backend.has_addresses or backend.is_row_major(tensor)
    return is_plain and backend.device(tensor) == backend.device(weight)
