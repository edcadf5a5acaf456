"""How one tensor of a model, with its slots, is made from the arrays of a file."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry, contiguous
from tlx_optim.checkpoint.file import Source
from tlx_optim.checkpoint.metadata import gradient_key, slot_key, tensor_key
from tlx_optim.common.deferred import Deferred
from tlx_optim.common.text import listed
from tlx_optim.ir.code import HALF_DTYPES
from tlx_optim.ir.slots import RESIDUAL
from tlx_optim.layers.view import View
from tlx_optim.port import conversion, gates, shaped_slots
from tlx_optim.port.matches import Match
from tlx_optim.port.matching import Rules
from tlx_optim.port.pieces import Piece, is_whole, joined
from tlx_optim.port.precision import retyped

Read = Callable[[Entry], np.ndarray]


class Transfer:
    """Making one checks the shapes. Arrays are read only when they are asked for."""

    def __init__(
        self, file: Source, contents: Contents, matches: Sequence[Match], rules: Rules
    ) -> None:
        self.wanted, self.matches = matches[0].wanted.entry, matches
        self.conversions = [conversion.plan(match, rules) for match in matches]
        self._file, self._contents = file, contents
        for match in matches:
            gates.check_bias(match, lambda entry: file.array(tensor_key(entry.name)))
            if len({bool(piece.left_out) for piece in match.terms}) > 1:
                raise ValueError(
                    f"{self.wanted.name!r} is the sum of {listed([x.name for x in match.terms])}, "
                    "and the file leaves one of them out. Save without trainable_only=True"
                )
        self._stored = [
            (match, convert.apply)
            for match, convert in zip(matches, self.conversions)
            if not match.saved.left_out
        ]
        #: Whether the values must be rounded to the model's dtype, which they may not fit.
        self.is_retyped = any(x.summed or x.saved.dtype != self.wanted.dtype for x in matches)
        self._slot_dtype = np.dtype("float64" if self.wanted.dtype == "float64" else "float32")
        self._sources = list({x.saved.entry.name: x.saved.entry for x in matches}.values())
        #: Whether every value has the place in the model's tensor that it had in the saved one.
        self._is_unchanged = len(self._sources) == 1 and all(
            each.description is conversion.UNCHANGED for each in self.conversions
        )

    @property
    def has_value(self) -> bool:
        return bool(self._stored)

    def reading(self, file: Source) -> "Transfer":
        """The same transfer, from a file that has the same tensors with other values."""
        twin = copy.copy(self)
        twin._file = file
        return twin

    def value(self, with_state: bool = False) -> np.ndarray:
        if not self.is_retyped:
            return self._summed(lambda entry: self._file.array(tensor_key(entry.name)))
        return retyped(self._exact_value(with_state), self.matches[0].saved, self.wanted)

    def slots(self) -> dict[str, Deferred]:
        """A half-precision weight's residual follows the dtype, so no float32 value is lost."""
        names = self._file.metadata.slots(self.matches[0].saved.entry)
        reads: dict[str, Callable[[], np.ndarray]] = {
            name: partial(self._slot, name) for name in names
        }
        if self.is_retyped or RESIDUAL in reads:
            reads.pop(RESIDUAL, None)
            if names and (self.wanted.dtype in HALF_DTYPES or not self.is_retyped):
                reads[RESIDUAL] = self._residual
        shape = self.wanted.native_shape
        return {name: Deferred(shape, self._slot_dtype, x) for name, x in reads.items()}

    def view(self, in_model: View, split: int) -> View:
        """How a matrix rule is to see the tensor: as it did, as far as this layout allows."""
        saved: Any = self._file.metadata.view(self._sources[0])
        if self._is_unchanged:
            return saved
        # The run keeps its choice of which weights are matrices, as its slots go with that.
        in_model = in_model._replace(is_matrix=saved.is_matrix)
        # Only some layers know that they hold a query, a key and a value.
        is_alike = saved.stack == in_model.stack and saved.whole_shape == in_model.whole_shape
        if len(self._sources) == 1 and is_alike:
            return in_model._replace(shape=saved.shape, parts=saved.parts)
        return in_model.split(split)

    def is_seen_alike(self, view: View) -> bool:
        """Whether `view` shows the saved run's matrices, if in another order of rows or columns."""
        if self._is_unchanged:
            return True
        for match in self.matches:
            saved: Any = self._file.metadata.view(match.saved.entry)
            sides = (saved, match.saved), (view, match.wanted)
            if (saved.is_matrix or view.is_matrix) and (
                (saved.shape, saved.is_matrix) != (view.shape, view.is_matrix)
                or any(seen.axes != (x.part or x.entry).axes for seen, x in sides)
                or list(match.axes or ()) != sorted(match.axes or ())
            ):
                return False
        return True

    def shaped_slots(self, view: View) -> dict[str, Deferred]:
        """One that moves may not fit, so it is made now as a check, and again when it is needed."""
        first, slots = self._sources[0], {}
        for name, shape in self._file.metadata.slot_shapes(first).items():
            read: Any = partial(self._file.array, slot_key(first.name, name))
            if not self._is_unchanged:
                read = partial(self._shaped_slot, name, view)
                shape = read().shape
            slots[name] = Deferred(shape, self._slot_dtype, read)
        return slots

    def gradient(self) -> np.ndarray:
        return self._state(gradient_key)

    def _shaped_slot(self, name: str, view: View) -> np.ndarray:
        slot = shaped_slots.moved(self._file, self._sources, name, self._joined, view)
        if slot is None:
            raise ValueError(
                f"the slot {name!r} of {self._sources[0].name!r} cannot become that of "
                f"{self.wanted.name!r}: the saved optimizer saw that weight in another layout or "
                "order than this model gives it. If it had bare weights, train with params=model. "
                "If it had the model, this slot cannot be ported to this layer. optimizer=None "
                "loads the model alone"
            )
        return slot

    def _slot(self, name: str) -> np.ndarray:
        metadata = self._file.metadata
        adds_up = name in metadata.tracked[self._sources[0].name].get("slots_of_weights", ())
        if not adds_up or all(x.summed is None for x in self.matches):
            return self._state(partial(slot_key, slot=name))

        def read(entry: Entry) -> np.ndarray:
            # A weight that was never trained is its own average.
            is_kept = name in metadata.slots(entry) and metadata.tracked[entry.name]["count"]
            key = slot_key(entry.name, name) if is_kept else tensor_key(entry.name)
            return self._file.array(key)

        return self._summed(read)

    def _residual(self) -> np.ndarray:
        if not self.is_retyped:
            return self._summed(lambda entry: self._file.array(slot_key(entry.name, RESIDUAL)))
        exact = self._exact_value(with_state=True)
        return np.asarray(exact - retyped(exact, self.matches[0].saved, self.wanted), np.float32)

    def _exact_value(self, with_state: bool) -> np.ndarray:
        def read(entry: Entry) -> np.ndarray:
            value = self._file.array(tensor_key(entry.name))
            if with_state and RESIDUAL in self._file.metadata.slots(entry):
                return value + self._file.array(slot_key(entry.name, RESIDUAL))
            return value

        return self._summed(read)

    def _summed(self, read: Read) -> np.ndarray:
        read = _remembering(read)

        def piece(match: Match) -> np.ndarray:
            terms = [x.take(read(x.entry)) for x in match.terms]
            if not terms:
                return np.zeros_like(match.saved.take(read(match.saved.entry)))
            return sum(terms[1:], terms[0])

        filled = [(match.wanted, convert(piece(match))) for match, convert in self._stored]
        is_all = is_whole([piece for piece, _ in filled])
        return contiguous(joined(filled, None if is_all else self._contents.read(self.wanted)))

    def _state(self, key: Callable[[str], str]) -> np.ndarray:
        return self._joined(lambda entry: self._file.array(key(entry.name)))

    def _joined(self, read: Read) -> np.ndarray:
        read = _remembering(read)
        filled: list[tuple[Piece, np.ndarray]] = [
            (match.wanted, convert(match.saved.take(read(match.saved.entry))))
            for match, convert in self._stored
        ]
        return contiguous(joined(filled, None))


def transfers(
    file: Source, contents: Contents, matches: Iterable[Match], rules: Rules
) -> list[Transfer]:
    by_tensor: dict[str, list[Match]] = {}
    for match in matches:
        by_tensor.setdefault(match.wanted.entry.name, []).append(match)
    return [Transfer(file, contents, each, rules) for each in by_tensor.values()]


def _remembering(read: Read) -> Read:
    """A fused tensor is read once for all of its pieces."""
    last: dict[str, np.ndarray] = {}

    def remembered(entry: Entry) -> np.ndarray:
        if entry.name not in last:
            last.clear()
            last[entry.name] = read(entry)
        return last[entry.name]

    return remembered
