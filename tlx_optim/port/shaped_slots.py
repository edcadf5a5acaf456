"""Slots that have shapes of their own, such as Adafactor's factors, from one layout to another.

Such a slot is spread over its whole weight, moves as the weight does, and is folded up again.
"""

import math
from collections.abc import Callable

import numpy as np

from tlx_optim.checkpoint.entry import Entry, contiguous, unarranged
from tlx_optim.checkpoint.file import Source
from tlx_optim.checkpoint.metadata import slot_key
from tlx_optim.model.view import View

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


def moved(file: Source, first: Entry, slot: str, move: Move, wanted: View) -> np.ndarray | None:
    """The slot as `wanted` sees it. None if what the file has does not tell that."""
    metadata = file.metadata
    saved = metadata.view(first)
    assert saved is not None
    axes = _shrunk_axes(metadata.slot_shapes(first)[slot], saved)
    if axes is None:
        is_alike = (saved.parts, saved.shape) == (wanted.parts, wanted.shape)
        if not is_alike or not _keeps_order(first, saved, move, wanted):
            return None
        return file.array(slot_key(first.name, slot))
    if len(wanted.shape) != len(saved.shape):
        return None
    whole = _seen(wanted, move(lambda entry: np.asarray(spread(file, entry, slot))))
    folded = whole[(..., *(slice(1 if shrunk else None) for shrunk in axes))]
    if not np.array_equal(whole, np.broadcast_to(folded, whole.shape), equal_nan=True):
        return None
    return np.array(folded, order="C")


def _shrunk_axes(stored: tuple[int, ...], view: View) -> list[bool] | None:
    own, whole = stored[view.parts > 1 :], view.shape
    # A square of the weight's own shape may as well have the same axis twice.
    is_in_doubt = own == whole and len(own) > 1 and own[-1] == own[-2] > 1
    if is_in_doubt or len(own) != len(whole) or any(a not in (1, b) for a, b in zip(own, whole)):
        return None
    return [size == 1 for size in own]


def _keeps_order(entry: Entry, saved: View, move: Move, wanted: View) -> bool:
    places = np.arange(math.prod(saved.native_shape))
    stored = _stored(entry, saved, places)
    found = move(lambda each: stored if each.name == entry.name else np.full(each.shape, -1))
    return np.array_equal(_seen(wanted, found).ravel(), places)


def _stored(entry: Entry, view: View, seen: np.ndarray) -> np.ndarray:
    return entry.to_stored(unarranged(seen, view.axes, view.native_shape))


def _seen(view: View, native: np.ndarray) -> np.ndarray:
    return contiguous(native.transpose(view.axes)).reshape(view.slot_shape(view.shape))
