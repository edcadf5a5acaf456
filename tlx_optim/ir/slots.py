"""The tensors that are kept for a weight: their names, shapes and dtypes."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.common import arguments
from tlx_optim.common.aliases import Shape
from tlx_optim.ir.blocks import TOP_CODES, block_count, pack
from tlx_optim.ir.code import HALF_DTYPES, compute_dtype
from tlx_optim.ir.rule import Slot
from tlx_optim.ir.shapes import ShapedTracer
from tlx_optim.ir.trace import Ops, Trace, Tracer
from tlx_optim.ir.update import Update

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
    unsigned = _never_negative(trace, {at for at, name in names.items() if firsts[name] >= 0})
    # A signed code may round to 0, which a divisor must not.
    divided_by = _divisors(trace)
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


# The rest finds out from a rule's arithmetic which 8-bit form each of its slots can have.

#: An operand is an earlier entry, or else a constant.
_Operand = int | float
_NORMS = ("norm", "norm_over")


def _never_negative(trace: Trace, candidates: set[int]) -> set[int]:
    """Those of the inputs `candidates`, which start at 0 or more, that no step takes below 0."""
    entries, outputs = _with_constants(trace), dict(trace.form.outputs)
    known: list[bool] = []

    def holds(x: _Operand) -> bool:
        return known[x] if type(x) is int else x >= 0

    for index, (op, args) in enumerate(entries):
        if op == "mul":
            factors = Counter(_factors(entries, index))
            known.append(all(count % 2 == 0 or holds(x) for (_, x), count in factors.items()))
        elif op in ("add", "div", "minimum", "where", "mean", "transpose", "reshape"):
            known.append(all(map(holds, args[-2:])))
        elif op == "maximum":
            known.append(any(map(holds, args)))
        elif op == "pow":
            known.append(holds(args[0]) or (type(args[1]) is float and args[1] % 2 == 0))
        elif op == "input":
            known.append(trace.form.entries[index][1] in candidates)
        else:
            known.append(op in ("abs", "sqrt", *_NORMS))
    kept = {position for position in candidates if known[outputs[position]]}
    return kept if kept == candidates else _never_negative(trace, kept)


def _divisors(trace: Trace) -> set[int]:
    """The input positions that something is divided by, other than through a square or a norm."""
    entries, reached = _with_constants(trace), set[_Operand]()
    for index, (op, args) in reversed(list(enumerate(entries))):
        tensors = [x for x in args if type(x) is int]
        is_square = op == "mul" and len(tensors) == 2 and tensors[0] == tensors[1]
        if index in reached and op not in _NORMS and not is_square:
            reached.update(tensors)
        elif op in ("div", "pow"):
            operand = args[1] if op == "div" else args[0]  # A power may be negative.
            if type(operand) is int:
                reached.add(operand)
    leaves = enumerate(trace.form.entries)
    return {entry[1] for index, entry in leaves if entry[0] == "input" and index in reached}


def _with_constants(trace: Trace) -> list[tuple[str, list[_Operand]]]:
    """Each entry's operation and operands, with the value of each constant filled in."""
    constants, entries = iter(trace.constants), []
    for op, *args in trace.form.entries:
        is_leaf = op in ("input", "scalar", "device_scalar")
        operands = [] if is_leaf else [x for x in args if not isinstance(x, tuple)]
        entries.append((op, [x if type(x) is int else next(constants) for x in operands]))
    return entries


def _factors(entries: list[tuple[str, list[_Operand]]], x: _Operand) -> list[tuple[type, _Operand]]:
    """The factors of a product, each with its type, since the entry 2 is not the constant 2."""
    if type(x) is not int or entries[x][0] != "mul":
        return [(type(x), x)]
    return [factor for arg in entries[x][1] for factor in _factors(entries, arg)]
