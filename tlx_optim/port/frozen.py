"""Frozen weights that a file leaves out, and the sums by which it knows them again."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common.text import listed
from tlx_optim.port.allow import Doubt
from tlx_optim.port.matches import Match
from tlx_optim.port.pieces import Piece, pieces_of
from tlx_optim.port.transfer import Transfer

Sums = tuple[float, float]
#: Shares of the norm: for the same dtype, and for a copy that was rounded to another.
_EXACT, _ROUNDED = 1e-6, 2e-2


def left_out(entry: Entry, native: np.ndarray) -> Entry:
    """With the sum and the norm of each of its parts, which no layout changes."""
    pieces = sorted(pieces_of([entry]), key=_index)
    return replace(entry, left_out=tuple(x for p in pieces for x in _sums(p.take_native(native))))


def doubts(contents: Contents, moves: Sequence[Transfer]) -> Iterator[Doubt]:
    if other := [move.wanted.name for move in moves if not _is_the_same(contents, move)]:
        yield Doubt(
            "base",
            f"the file leaves out the frozen {listed(other)}, and the model has other values there "
            "than the saved one had",
            "Load the weights of the base model first",
        )


def sums_of(piece: Piece) -> Sums | None:
    """None for a share that a probe has cut, and so has checked."""
    sums = piece.left_out
    if piece.part:
        if len(sums) != 2 * len(piece.parts):
            return None
        sums = sums[2 * _index(piece) :][:2]
    return sum(sums[::2]), math.hypot(*sums[1::2])


def agree(saved: Sums | None, found: Sums | None, match: Match) -> bool:
    share = _EXACT if match.saved.dtype == match.wanted.dtype else _ROUNDED
    return not (saved and found) or all(
        abs(a - b) <= share * saved[1] for a, b in zip(saved, found)
    )


def _is_the_same(contents: Contents, move: Transfer) -> bool:
    matches = [x for x in move.matches if x.saved.left_out and x.summed is None]
    native = contents.read(move.wanted) if matches else np.empty(0)
    return all(agree(sums_of(x.saved), _sums(x.wanted.take_native(native)), x) for x in matches)


def _index(piece: Piece) -> int:
    return piece.parts.index(piece.part) if piece.part else 0


def _sums(array: np.ndarray) -> Sums:
    values = np.nan_to_num(array.real.astype("float64"), posinf=0, neginf=0, copy=False).ravel()
    return float(values.sum()), math.sqrt(values @ values)
