"""Applies a mapping's entry to a file: a tensor's value, and the slots that follow it.

Most slots have their weight's shape, and simply take its steps. One with a shape of its own, such
as a factor of Adafactor's, is spread over its whole weight, takes the steps, and is folded again.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.metadata import slot_key
from tlx_optim.common.deferred import Deferred
from tlx_optim.ir.code import HALF_DTYPES
from tlx_optim.ir.slots import RESIDUAL
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.view import View
from tlx_optim.port import steps
from tlx_optim.port.conversion import is_unchanged
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import MappingEntry
from tlx_optim.port.members import real_tensor
from tlx_optim.port.replay import moves


def with_residual(file: WeightFile, entry: Entry) -> np.ndarray:
    """Returns the float32 value that the optimizer keeps of a tensor, if it is more exact."""
    value = file.tensor(entry)
    return value + file.slot(entry, RESIDUAL) if RESIDUAL in file.metadata.slots(entry) else value


class StateTransfer:
    """Makes the optimizer's state for one tensor of the model. Arrays are read only on demand."""

    def __init__(self, file: WeightFile, entry: MappingEntry) -> None:
        self._file, self._entry = file, entry
        if entry.matches or entry.step is None:
            sources = [real_tensor(match.saved.entry) for match in entry.matches]
            self.is_unchanged = is_unchanged(entry.matches)
        else:  # A mapping made the entry.
            sources = steps.sources_of(entry.step)
            self.is_unchanged = isinstance(entry.step, steps.Read)
        #: The file's tensors whose state it takes.
        self.sources = list({source.name: source for source in sources}.values())
        self._dtype = np.dtype("float64" if entry.target.dtype == "float64" else "float32")

    def slots(self) -> dict[str, Deferred]:
        """Returns the slots, as if each had its weight's shape: see `shaped_slots`."""
        return {name: self._deferred(name, read) for name, read in self.readers().items()}

    def readers(self) -> dict[str, Callable[[], np.ndarray]]:
        """Returns what makes each of `slots`, by its name."""
        target, names = self._entry.target, self._file.metadata.slots(self.sources[0])
        reads: dict[str, Callable[[], np.ndarray]] = {
            name: partial(self._slot, name) for name in names if name != RESIDUAL
        }
        # The residual follows the model's dtype, so that no float32 value is lost.
        if self._entry.is_rounded:
            if names and target.dtype in HALF_DTYPES:
                reads[RESIDUAL] = self._new_residual
        elif RESIDUAL in names:
            reads[RESIDUAL] = partial(self._entry.exact_value, self._reader(RESIDUAL))
        return reads

    def _deferred(self, name: str, read: Callable[[], np.ndarray]) -> Deferred:
        """Adds the quicker ways to read a slot whose values only move."""
        file, step, peek, filler = self._file, self._entry.step, None, None
        if step and not (name == RESIDUAL and self._entry.is_rounded):
            keys = {source.name: slot_key(source.name, name) for source in self.sources}
            if isinstance(step, steps.Read):
                filler = partial(file.filler, keys[step.entry.name])
            if all(map(file.bits.__contains__, keys.values())) and steps.only_moves(step):
                peek = partial(self._entry.state, lambda source: file.bits[keys[source.name]]())
        return Deferred(self._entry.target.model_shape, self._dtype, read, peek, filler)

    def view(self, in_model: View, split: int) -> View:
        """Returns how a matrix rule is to see the tensor: as before, where the layout allows."""
        saved = self._saved_view(self.sources[0])
        if self.is_unchanged:
            return saved
        # The run keeps its choice of which weights are matrices, since its slots depend on that.
        in_model = in_model._replace(is_matrix=saved.is_matrix)
        # Only some layers know that they hold a query, a key and a value.
        cuts = {(x.cuts, x.shape) for x in map(self._saved_view, self.sources)}
        if len(cuts) == 1 and saved.whole_shape == in_model.whole_shape:
            return in_model.in_parts(in_model.members * saved.cuts, saved.shape)
        return in_model.split(split)

    def is_seen_alike(self, view: View) -> bool:
        """Returns whether `view` shows the saved run's matrices, each whole and the same way up.

        Their rows and columns may be in another order, which a matrix rule's update follows.
        """
        if self.is_unchanged or self._entry.step is None:
            return True
        saved = {source.name: self._saved_view(source) for source in self.sources}
        if not (view.is_matrix or any(x.is_matrix for x in saved.values())):
            return True
        if any((x.shape, x.is_matrix) != (view.shape, view.is_matrix) for x in saved.values()):
            return False
        size, origins = math.prod(view.shape), dict[int, object]()
        for move, shapes in _between_views(self._entry.step, saved, view):
            origin = move.source, move.taken // size
            if origins.setdefault(move.placed // size, origin) != origin:
                return False  # This matrix has values from two of the saved ones.
            for run in move.runs:
                axis_before = moves.axis_of(run._replace(placed=abs(run.taken)), shapes[0])
                if axis_before != moves.axis_of(run, shapes[1]):
                    return False
        return True

    def shaped_slots(self, view: View) -> dict[str, Deferred]:
        """Returns the slots that have shapes of their own, as a rule with `view` needs them."""
        first, slots = self.sources[0], {}
        for name, shape in self._file.metadata.slot_shapes(first).items():
            read = partial(self._file.slot, first, name)
            if not self.is_unchanged:
                read = partial(self._shaped_slot, name, view)
                shape = read().shape  # It is made once now, as it may not fit the new layout.
            slots[name] = Deferred(shape, self._dtype, read)
        return slots

    def _reader(self, slot: str) -> Callable[[Entry], np.ndarray]:
        return partial(self._file.slot, slot=slot)

    def _saved_view(self, entry: Entry) -> View:
        view = self._file.metadata.view(entry)
        assert view is not None
        return view

    def _slot(self, name: str) -> np.ndarray:
        metadata = self._file.metadata
        holds_weights = name in metadata.tracked[self.sources[0].name].get("slots_of_weights", ())
        if not (holds_weights and self._entry.step) or steps.only_moves(self._entry.step):
            return self._entry.state(self._reader(name))

        def read(entry: Entry) -> np.ndarray:
            # A weight that was never trained is its own average.
            is_trained = name in metadata.slots(entry) and metadata.tracked[entry.name]["count"]
            return self._file.slot(entry, name) if is_trained else self._file.tensor(entry)

        return self._entry.exact_value(read)  # Averages of biases add up as the biases do.

    def _new_residual(self) -> np.ndarray:
        exact = self._entry.exact_value(partial(with_residual, self._file))
        return np.asarray(exact - self._entry.rounded(exact), np.float32)

    def _shaped_slot(self, name: str, view: View) -> np.ndarray:
        shapes = self._file.metadata.slot_shapes
        axes, *others = (_reduced_axes(shapes(x)[name], self._saved_view(x)) for x in self.sources)
        if axes is None or len(axes) != len(view.shape) or any(x != axes for x in others):
            slot = self._by_whole_parts(name, view)
        else:
            slot = self._by_spreading(name, view, axes)
        if slot is None:
            raise ValueError(
                f"the slot {name!r} of {self.sources[0].name!r} cannot become that of "
                f"{self._entry.target.name!r}: the saved optimizer saw that weight in another "
                "layout or order than this model gives it. If it had bare weights, train with "
                "params=model. If it had the model, this slot cannot be ported to this layer. "
                "optimizer=None loads the model alone"
            )
        return slot

    def _by_spreading(self, name: str, view: View, reduced: list[bool]) -> np.ndarray | None:
        """Returns the slot, or None if it does not stay constant along its `reduced` axes."""
        whole = _seen(view, self._entry.state(lambda x: np.asarray(spread(self._file, x, name))))
        folded = whole[(..., *(slice(1 if is_reduced else None) for is_reduced in reduced))]
        is_constant = (whole == folded) | (np.isnan(whole) & np.isnan(folded))
        return np.array(folded, order="C") if is_constant.all() else None

    def _by_whole_parts(self, name: str, view: View) -> np.ndarray | None:
        """Returns a slot whose axes mean nothing to us, or None unless each part arrives as it was.

        To find that out, the values of all parts are numbered, and the numbers take the steps.
        """
        size, first_part, parts = math.prod(view.shape), {}, list[np.ndarray]()
        for entry in self.sources:
            saved, array = self._saved_view(entry), self._file.slot(entry, name)
            if saved.shape != view.shape:
                return None
            first_part[entry.name] = len(parts)
            parts += list(array) if saved.parts > 1 else [array]
        dtype = np.min_scalar_type(size * len(parts))

        def numbers(entry: Entry) -> np.ndarray:
            saved, start = self._saved_view(entry), first_part[entry.name] * size
            return _unseen(saved, np.arange(start, start + saved.parts * size, dtype=dtype))

        found = _seen(view, self._entry.state(numbers)).reshape(view.parts, size)
        starts = found[:, :1]
        if (starts % size).any() or (found - starts != np.arange(size, dtype=dtype)).any():
            return None
        chosen = [parts[start // size] for start in starts.ravel().tolist()]
        if len({part.shape for part in chosen}) > 1:
            return None
        return np.stack(chosen).reshape(view.slot_shape(chosen[0].shape))


def _between_views(
    step: steps.Step, saved: Mapping[str, View], view: View
) -> Iterator[tuple[moves.Move, tuple[Sizes, Sizes]]]:
    """Yields the moves from the saved run's matrices to those of `view`, and the two shapes."""
    into_view = moves.of_layout(view.layout, view.model_shape)
    for move in moves.composed(into_view, moves.moves_of(step)):
        old = saved[move.source.names[0]]
        out_of_view = [x.undone(move.source) for x in moves.of_layout(old.layout, old.model_shape)]
        shapes = (old.parts, *old.shape), (view.parts, *view.shape)
        for whole in moves.composed([move], out_of_view):
            yield from ((part, shapes) for part in moves.along_axes(whole, *shapes))


def spread(file: WeightFile, entry: Entry, slot: str) -> np.ndarray | None:
    """Returns a slot in the shape of its weight, or None if its axes are not the weight's."""
    array, view = file.slot(entry, slot), file.metadata.view(entry)
    if view is None or slot not in file.metadata.slot_shapes(entry):
        return array
    if _reduced_axes(array.shape, view) is None:
        return None
    return _unseen(view, np.broadcast_to(array, view.slot_shape(view.shape)))


def _reduced_axes(stored: Sizes, view: View) -> list[bool] | None:
    """Returns along which of its weight's axes a slot has size 1, or None if it has other axes."""
    own, whole = stored[1:] if view.parts > 1 else stored, view.shape
    # A square of the weight's own shape may just as well have the same axis twice.
    is_ambiguous = own == whole and len(own) > 1 and own[-1] == own[-2] > 1
    if is_ambiguous or len(own) != len(whole) or any(a not in (1, b) for a, b in zip(own, whole)):
        return None
    return [size == 1 for size in own]


def _seen(view: View, tensor: np.ndarray) -> np.ndarray:
    return view.layout.apply(tensor).reshape(view.slot_shape(view.shape))


def _unseen(view: View, seen: np.ndarray) -> np.ndarray:
    return view.layout.undo(seen, view.model_shape)
