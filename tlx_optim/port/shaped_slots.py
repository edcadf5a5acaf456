"""Slots that have shapes of their own, such as Adafactor's factors, from one layout to another.

Such a slot is spread over its whole weight, moves as the weight does, and is folded up again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tlx_optim.checkpoint.entry import Entry, unarranged
from tlx_optim.checkpoint.file import Source
from tlx_optim.checkpoint.metadata import slot_key
from tlx_optim.layers.view import View
from tlx_optim.port.pieces import Piece

#: Makes the model's tensor from a function that reads stored arrays.
Move = Callable[[Callable[[Entry], np.ndarray]], np.ndarray]


def spread(file: Source, entry: Entry, slot: str) -> np.ndarray | None:
    """A slot in the stored layout of its weight. None if its axes are not the weight's."""
    array, view = file.array(slot_key(entry.name, slot)), file.metadata.view(entry)
    if view is None or slot not in file.metadata.slot_shapes(entry):
        return array
    if _shrunk_axes(array.shape, view) is None:
        return None
    return _stored(entry, view, np.broadcast_to(array, view.slot_shape(view.shape)))


def of_piece(file: Source, piece: Piece, slot: str) -> np.ndarray:
    """A slot as it is stored, but of a fused tensor only the part that is `piece`."""
    entry = piece.entry
    array, view = file.array(slot_key(entry.name, slot)), file.metadata.view(entry)
    is_shaped = slot in file.metadata.slot_shapes(entry)
    if is_shaped and view and piece.part and len(entry.parts) == view.parts > 1:
        return array[entry.parts.index(piece.part)]
    return array


def moved(
    file: Source, sources: Sequence[Entry], slot: str, move: Move, wanted: View
) -> np.ndarray | None:
    """The slot as `wanted` sees it. None if what the file has does not tell that."""
    views: dict[str, Any] = {entry.name: file.metadata.view(entry) for entry in sources}
    kinds = [_shrunk_axes(file.metadata.slot_shapes(x)[slot], views[x.name]) for x in sources]
    axes = kinds[0]
    if axes is None or len(axes) != len(wanted.shape) or any(x != axes for x in kinds):
        return _by_parts(file, sources, slot, move, wanted)
    whole = _seen(wanted, move(lambda entry: np.asarray(spread(file, entry, slot))))
    folded = whole[(..., *(slice(1 if shrunk else None) for shrunk in axes))]
    is_even = (whole == folded) | (np.isnan(whole) & np.isnan(folded))
    return np.array(folded, order="C") if is_even.all() else None


def _shrunk_axes(stored: tuple[int, ...], view: View) -> list[bool] | None:
    own, whole = stored[view.parts > 1 :], view.shape
    # A square of the weight's own shape may as well have the same axis twice.
    is_in_doubt = own == whole and len(own) > 1 and own[-1] == own[-2] > 1
    if is_in_doubt or len(own) != len(whole) or any(a not in (1, b) for a, b in zip(own, whole)):
        return None
    return [size == 1 for size in own]


def _by_parts(
    file: Source, sources: Sequence[Entry], slot: str, move: Move, wanted: View
) -> np.ndarray | None:
    """A slot whose axes mean nothing to us can only go with a part that arrives as it was."""
    size, first_part, parts = math.prod(wanted.shape), {}, list[np.ndarray]()
    for entry in sources:
        view: Any = file.metadata.view(entry)
        if view.shape != wanted.shape:
            return None
        array, first_part[entry.name] = file.array(slot_key(entry.name, slot)), len(parts)
        parts += list(array) if view.parts > 1 else [array]
    dtype = np.min_scalar_type(size * len(parts))

    def places(entry: Entry) -> np.ndarray:
        view: Any = file.metadata.view(entry)
        start = first_part[entry.name] * size
        return _stored(entry, view, np.arange(start, start + view.parts * size, dtype=dtype))

    found = _seen(wanted, move(places)).reshape(wanted.parts, size)
    starts = found[:, :1]
    if (starts % size).any() or (found - starts != np.arange(size, dtype=dtype)).any():
        return None
    chosen = [parts[start // size] for start in starts.ravel().tolist()]
    if len({part.shape for part in chosen}) > 1:
        return None
    return np.stack(chosen).reshape(wanted.slot_shape(chosen[0].shape))


def _stored(entry: Entry, view: View, seen: np.ndarray) -> np.ndarray:
    return entry.to_stored(unarranged(seen, view.axes, view.native_shape))


def _seen(view: View, native: np.ndarray) -> np.ndarray:
    return native.transpose(view.axes).reshape(view.slot_shape(view.shape))
