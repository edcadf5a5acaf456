"""Frozen weights that a file leaves out, and the sums by which a model's are recognized as them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common.text import listed
from tlx_optim.port.allow import Risk
from tlx_optim.port.mapping import MappingEntry, Matching
from tlx_optim.port.matches import Match
from tlx_optim.port.members import value_of
from tlx_optim.port.pieces import Piece, pieces_of

#: The sum and the norm of some values, which no layout changes.
Sums = tuple[float, float]
#: By what share of the norm the sums may differ: in one dtype, and after rounding to another.
_EXACT, _ROUNDED = 1e-6, 2e-2


def left_out(entry: Entry, value: np.ndarray) -> Entry:
    """Returns the entry for a file that leaves the tensor out: it has the sums of each part."""
    pieces = sorted(pieces_of([entry]), key=_index)
    sums = [number for piece in pieces for number in _sums(piece.layout.apply(value))]
    return replace(entry, left_out=tuple(sums))


def risks(contents: Contents, matching: Matching) -> Iterator[Risk]:
    """Yields a risk if the model has other values than the saved one where the file has none."""
    changed = [entry.target.name for entry in matching.entries if not _is_the_same(contents, entry)]
    if changed:
        yield Risk(
            "base",
            f"the file leaves out the frozen {listed(changed)}, and the model has other values "
            "there than the saved one had",
            "Load the weights of the base model first",
        )


def sums_of(piece: Piece) -> Sums | None:
    """Returns the recorded sums of a piece; None for one that a probe has cut, and so checked."""
    sums = piece.left_out
    if math.isnan(sums[0]):  # It is a member of a stack.
        return None
    if piece.part:
        if len(sums) != 2 * len(piece.parts):
            return None
        sums = sums[2 * _index(piece) :][:2]
    return sum(sums[::2]), math.hypot(*sums[1::2])


def agree(saved: Sums | None, found: Sums | None, match: Match) -> bool:
    if saved is None or found is None:
        return True
    share = _EXACT if match.saved.dtype == match.wanted.dtype else _ROUNDED
    return all(abs(a - b) <= share * saved[1] for a, b in zip(saved, found))


def _is_the_same(contents: Contents, entry: MappingEntry) -> bool:
    matches = [x for x in entry.matches if x.saved.left_out and x.summed is None]
    value = contents.read(entry.target) if matches else np.empty(0)
    return all(agree(sums_of(x.saved), _sums(_taken(x.wanted, value)), x) for x in matches)


def _taken(piece: Piece, tensor: np.ndarray) -> np.ndarray:
    return piece.layout.apply(value_of(piece.entry, tensor))


def _index(piece: Piece) -> int:
    return piece.parts.index(piece.part) if piece.part else 0


def _sums(array: np.ndarray) -> Sums:
    values = np.nan_to_num(array.real.astype("float64"), posinf=0, neginf=0, copy=False).ravel()
    return float(values.sum()), math.sqrt(values @ values)
