"""The tensors that are kept for a weight: their names, shapes and dtypes."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Shape
from tlx_optim.ir.blocks import TOP_CODES, block_count, pack
from tlx_optim.ir.code import HALF_DTYPES, compute_dtype
from tlx_optim.ir.shapes import ShapedTracer
from tlx_optim.ir.slot_roles import divisors, never_negative
from tlx_optim.ir.trace import Ops, Tracer
from tlx_optim.ir.update import Update
from tlx_optim.rule import Slot

#: The slot of a half-precision weight that holds what rounding took from its float32 value.
RESIDUAL = "residual"
#: The scales of an 8-bit slot are a slot too, named with this suffix.
SCALES = ".scales"


class StoredSlot(NamedTuple):
    """A tensor that is kept for a weight. Whatever makes, checks or reads one asks `slots_of`."""

    first_value: float
    shape: Shape
    dtype: str
    #: The shape that the program sees, unless the slot is laid out as its weight is.
    own_shape: Shape | None = None


def slots_of(update: Update, dtype: str, shape: Shape = ()) -> dict[str, StoredSlot]:
    """Returns a weight's slots as programs take them: the update's, any residual, any scales."""
    wide, small = compute_dtype(dtype), small_dtypes(update)
    slots = {name: _declared(update, name, x, shape, wide) for name, x in update.slots.items()}
    if has_residual(update, dtype):
        slots[RESIDUAL] = StoredSlot(0.0, shape, wide)
    for name, stored in small.items():
        first = slots[name].first_value
        if stored in TOP_CODES:
            blocks = (block_count(math.prod(shape)),)
            first, scale = _packed_number(first, stored)
            slots[name + SCALES] = StoredSlot(scale, blocks, wide, blocks)
        slots[name] = StoredSlot(first, shape, stored)
    return slots


@lru_cache(maxsize=64)
def _packed_number(value: float, dtype: str) -> tuple[int, float]:
    codes, scales = pack(np.array([value], np.float32), dtype)
    return codes.item(), scales.item()


def every_slot_of(update: Update, shape: Shape = ()) -> dict[str, StoredSlot]:
    """Returns every slot that a weight of any dtype can have, each in float32."""
    declared: dict[str, Any] = {**update.slots, RESIDUAL: 0.0}
    return {name: _declared(update, name, x, shape, "float32") for name, x in declared.items()}


def has_residual(update: Update, dtype: str) -> bool:
    return dtype in HALF_DTYPES and update.storage.residual


def small_dtypes(update: Update) -> Mapping[str, str]:
    """The dtype of each slot that is not as wide as the arithmetic."""
    return {} if update.storage.slot_dtype == "float32" else _small_dtypes(update)


@lru_cache(maxsize=1024)
def _small_dtypes(update: Update) -> dict[str, str]:
    exact, declared = {*update.slots_of_weights, *update.rule.exact_slots()}, update.slots
    unknown = exact - declared.keys()
    if unknown:
        raise ValueError(f"{update.name} names {min(unknown)!r} as exact, but has no such slot")
    names = {
        position: name
        for position, (name, slot) in enumerate(declared.items(), 2)
        if name not in exact and not isinstance(slot, Slot)
    }
    if update.storage.slot_dtype == "bfloat16":
        return dict.fromkeys(names.values(), "bfloat16")
    view = update.view
    tracer = Tracer() if view is None else ShapedTracer("float32", view.shape)
    shapes = [None, None, *(x.shape if isinstance(x, Slot) else None for x in declared.values())]
    inputs = [tracer.input(*each) for each in enumerate(shapes)]
    k = tracer.scalars(update.scalars(1, 1.0))
    _, *new = update.apply(Ops(tracer), k, inputs[0], inputs[1], inputs[2:])
    trace = tracer.finish(dict(enumerate([inputs[0], inputs[1], *new])))
    firsts: Any = declared
    unsigned = never_negative(trace, {at for at, name in names.items() if firsts[name] >= 0})
    # A signed code may round to 0, which a divisor must not.
    divided_by = divisors(trace)
    return {
        name: "uint8" if at in unsigned else "bfloat16" if at in divided_by else "int8"
        for at, name in names.items()
    }


def _declared(
    update: Update, name: str, slot: float | Slot, shape: Shape, dtype: str
) -> StoredSlot:
    if not isinstance(slot, Slot):
        return StoredSlot(slot, shape, dtype)
    if update.view is None:
        raise TypeError(
            f"the slot {name!r} of {update.name} has a shape of its own: make the rule a "
            "subclass of tlx_optim.MatrixRule"
        )
    own = tuple(arguments.integer(f"a size of {name!r}", x, at_least=0) for x in slot.shape)
    return StoredSlot(slot.first_value, update.view.slot_shape(own), dtype, own)
