"""Finds, for each unit of the model, the units of the file whose weights it may have."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from itertools import chain, islice, permutations, product
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.metadata import LayerCall, activation_key
from tlx_optim.layers.layout import Sizes
from tlx_optim.layers.roles import CONVOLUTIONS
from tlx_optim.port.conversion import convert, squeezed
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.matches import Match, Sides, match_roles
from tlx_optim.port.names import spelling, words
from tlx_optim.port.pieces import Layer, Piece
from tlx_optim.port.probe import activations
from tlx_optim.port.probe.recording import has_constant_batch, has_small_weights
from tlx_optim.port.probe.units import Family, PinnedLayers, Unit, all_sizes, last_word
from tlx_optim.port.repairs import NO_REPAIR, Repair

_MOST_WAYS = 8
#: How many of one family are offered to a unit, and how far along the file others are looked for.
_MOST_OF_A_FAMILY, _MOST_AHEAD = 8, 64
#: The most rows that a table may have before its first position.
_MOST_LEADING_ROWS = 4


class Evidence(IntEnum):
    """What speaks for or against two units being the same, from the best evidence to the worst."""

    SAME_INPUT = 0
    NONE = 1  # One side does not show this layer's input.
    OTHER_INPUT = 2
    CALLED_ON_ONE_SIDE = 3


#: How many layers to try on such evidence. With another input, no weights could help.
_WORTH_TRYING = {Evidence.NONE: 4, Evidence.OTHER_INPUT: 1, Evidence.CALLED_ON_ONE_SIDE: 3}


class Candidate(NamedTuple):
    """A unit of the file, and one way to make the tensors of the model's unit from it."""

    saved: Unit
    way: int = 0  # An index into what `Candidates.ways` returns.
    repair: Repair = NO_REPAIR


class Seen(NamedTuple):
    """The input that a unit of the model is about to get."""

    size: int
    #: The indices of the recorded activations that it equals.
    same: Collection[int]


class Recording:
    """What the saved model's probe saw. Activations are read on demand."""

    def __init__(self, file: WeightFile) -> None:
        if file.metadata.probe is None:
            raise ValueError(
                "it holds no record of a probe. Load it into the model that it is from, and save "
                "that with tlx_optim.save(..., probe=)"
            )
        self.described = record = file.metadata.probe
        self.calls: dict[str, list[LayerCall]] = {}
        for call in record.calls:
            self.calls.setdefault(call.layer, []).append(call)
        self.activation = cache(lambda index: file.array(activation_key(index)))
        #: What the saved model's probe returned.
        self.result = list(map(self.activation, record.result))
        entries = file.metadata.entries
        self.is_batch_constant = has_constant_batch(record.calls, entries, self.activation)
        self.has_small_weights = has_small_weights(record.calls, entries, self.activation)
        inputs = {index for call in record.calls for index in call.inputs}
        profiles = {index: activations.profile(self.activation(index)) for index in inputs}
        self._inputs = sorted(inputs, key=lambda index: profiles[index][0])
        self._profiles = np.array([profiles[index] for index in self._inputs])
        self._norms = [profiles[index][0] for index in self._inputs]

    def inputs_like(self, profile: np.ndarray, tolerance: float) -> list[int]:
        """Returns the indices of the layers' inputs that have this profile."""
        start = bisect_left(self._norms, profile[0] * (1 - tolerance))
        stop = bisect_right(self._norms, profile[0] / max(1 - tolerance, 1e-9))
        if start >= stop:
            return []
        gaps = activations.profile_gaps(self._profiles[start:stop], profile)
        return [self._inputs[start + place] for place in np.flatnonzero(gaps <= tolerance)]

    def call_of(self, saved: Unit, number: int = 0) -> LayerCall | None:
        calls = self.calls.get(saved.layer.owner, ())
        return calls[number] if number < len(calls) else None

    def input_of(self, saved: Unit, number: int = 0) -> int | None:
        """Returns the index of the activation that a unit of the file got as its input."""
        call = self.call_of(saved, number)
        if call is None or saved.input is None or saved.input >= len(call.inputs):
            return None
        return call.inputs[saved.input]

    def output_of(self, saved: Unit, number: int = 0) -> int | None:
        """Returns the index of the activation that the unit's owner put out."""
        call = self.call_of(saved, number)
        return call.outputs[0] if call and call.outputs and saved.has_output else None


class Candidates:
    """Finds the units of the file that a unit of the model may be. All passes share this."""

    def __init__(
        self,
        record: Recording,
        in_file: Sequence[Unit],
        in_model: Sequence[Unit],
        pins: PinnedLayers,
        sides: Sides,
    ) -> None:
        self._record, self._pins, self._sides = record, pins, sides
        order = {name: index for index, name in enumerate(record.calls)}
        saved = sorted(in_file, key=lambda unit: order.get(unit.called_with, len(order)))
        #: The place of each of the file's units in the order of calls.
        self.place = {unit: index for index, unit in enumerate(saved)}
        #: The pairs of lengths, in the file and in the model, of tables that differ only in those.
        self.table_lengths = set(_table_lengths(in_file, in_model))
        #: For a table of the file: the one with a single row that must be folded into it.
        self.rows_to_add = dict(_rows_to_add(in_file, in_model))
        self.ways = cache(self._ways)
        self._by_sizes: dict[object, list[Unit]] = {}
        self._by_input: dict[int | None, list[Unit]] = {}
        self._by_name: dict[str, list[Unit]] = {}
        for unit in saved:
            for sizes in {unit.layer.sizes, all_sizes(unit.layer), *self._resized(unit)}:
                self._by_sizes.setdefault(sizes, []).append(unit)
            numbers = range(len(record.calls.get(unit.layer.owner, ())) or 1)
            for index in {record.input_of(unit, number) for number in numbers}:
                self._by_input.setdefault(index, []).append(unit)
            self._by_name.setdefault(_spelled(unit), []).append(unit)
        #: Each unit's place in its family, and the family's length.
        self._in_family = _places_in_families(in_file) | _places_in_families(in_model)
        self._by_place: dict[tuple[int, int], list[Unit]] = {}
        for unit in in_file:
            self._by_place.setdefault(self._in_family[unit], []).append(unit)

    def plausible(
        self, unit: Unit, is_called: bool, seen: Seen | None, taken: Mapping[Layer, int], last: int
    ) -> tuple[Evidence, list[Unit]]:
        """Returns the best evidence, and the units that have it and are not `taken`, best first.

        `seen` is None if the unit's input cannot be seen. `last` is the place of the last match.
        """

        def free(units: Iterable[Unit]) -> list[Unit]:
            return self._fitting((x for x in units if x.layer not in taken), unit)

        def rank(saved: Unit, start: int = 0) -> tuple[int, ...]:
            signs = (
                is_named(saved, unit),
                self.are_counterparts(saved, unit),
                # Many layers end in the same word, so the order of their calls says more.
                (saved in same or not is_called or not self._record.call_of(saved))
                and last_word(saved) == last_word(unit),
            )
            return *(not x for x in signs), (self.place[saved] - start) % len(self.place)

        same = {x for index in (seen.same if seen else ()) for x in self._by_input.get(index, ())}
        if fitting := free(sorted(same, key=rank)):
            return Evidence.SAME_INPUT, fitting
        counterparts = free(
            x
            for x in self._by_place.get(self._in_family[unit], ())
            if self.are_counterparts(x, unit)
        )
        # A stack keeps the order of its members, whose calls a probe may not see.
        if counterparts and any(x.is_member for x in (unit, *counterparts)):
            return Evidence.NONE, sorted(counterparts, key=rank)
        # With nothing else to go by, the likeliest is the one after the last match.
        start = last + 1 if unit.layer.kind else 0
        named = free(self._by_name.get(_spelled(unit), ()))
        found: dict[Evidence, list[Unit]] = {evidence: [] for evidence in Evidence}
        others = dict.fromkeys([*named, *counterparts, *free(self._ahead(unit, start, taken))])
        # Of two towers with layers of one shape, only one has inputs of this length.
        alike = {x for x in others if seen and self._input_size(x) == seen.size}
        # An expert may get every token in one model, and only those routed to it in the other.
        routed = () if alike.intersection(counterparts) else counterparts
        for saved in others:
            is_shown = seen is not None and saved not in routed
            found[self._evidence(unit, saved, is_called, is_shown, taken)].append(saved)
        best = min((evidence for evidence in found if found[evidence]), default=Evidence.NONE)
        likely = []
        for evidence, units in found.items():
            # Without good evidence for any unit, a few with worse evidence are tried too.
            if evidence == best or Evidence.OTHER_INPUT <= best < evidence:
                units.sort(key=partial(rank, start=start if evidence == Evidence.NONE else 0))
                if evidence == Evidence.OTHER_INPUT:
                    units.sort(key=lambda x: x not in alike)
                likely += units[: _WORTH_TRYING.get(evidence)]
        return best, likely

    def are_counterparts(self, saved: Unit, unit: Unit) -> bool:
        """Returns whether two units have the same place in families of the same length."""
        is_numbered = all(words(x.family.name.replace("#", "0")) for x in (saved, unit))
        place, length = self._in_family[unit]
        return is_numbered and length > 1 and self._in_family[saved] == (place, length)

    def feeds_a_batch_norm(self, saved: Unit) -> bool:
        index = self._record.output_of(saved)
        readers = [] if index is None else self._by_input.get(index, [])
        return [x.layer.kind for x in readers] == ["batch_norm"]

    def has_siblings(self, unit: Unit) -> bool:
        return self._in_family[unit][1] > 1

    def is_its_own(self, option: Candidate, unit: Unit) -> bool:
        """Returns whether the candidate is the same layer of the same class, taken as it is."""
        matches = self.ways(option.saved, unit)[option.way]
        return self._sides.same_framework and all(
            (x.saved.name, x.saved.layer_type, x.axes) == (x.wanted.name, x.wanted.layer_type, None)
            for x in matches
        )

    def _ahead(self, unit: Unit, start: int, taken: Collection[Layer]) -> Iterator[Unit]:
        """Yields the next free units of the same sizes, from the place `start` on."""
        for sizes in {unit.layer.sizes: 0, all_sizes(unit.layer): 0}:
            units = self._by_sizes.get(sizes, [])
            first = bisect_left(units, start, key=self.place.__getitem__)
            around = (units[x] for x in chain(range(first, len(units)), range(first)))
            yield from islice((x for x in around if x.layer not in taken), _MOST_AHEAD)

    def _fitting(self, units: Iterable[Unit], unit: Unit) -> list[Unit]:
        result, counts = [], Counter[Family]()
        for saved in units:
            # Two attention layers agree on which of their parts is the query.
            is_same_part = (
                len(unit.earlier) == len(saved.earlier) or unit.siblings != saved.siblings
            )
            if counts[saved.family] < _MOST_OF_A_FAMILY and is_same_part and self.ways(saved, unit):
                counts[saved.family] += 1
                result.append(saved)
        return result

    def _evidence(
        self, unit: Unit, saved: Unit, is_called: bool, is_shown: bool, taken: Collection[Layer]
    ) -> Evidence:
        """Judges a unit of the file that had another input, if that `is_shown` on both sides."""
        is_known = unit.layer.kind and saved.layer.kind == unit.layer.kind
        is_counterpart = self.are_counterparts(saved, unit)
        if not is_called and is_named(saved, unit):
            return Evidence.NONE
        if is_known and is_called != (saved.layer.owner in self._record.calls):
            # A router may have sent no token to this expert.
            return Evidence.NONE if is_counterpart else Evidence.CALLED_ON_ONE_SIDE
        if self._input_size(saved) is None:
            is_next = all(layer in taken for layer in saved.earlier)
            return Evidence.NONE if is_next else Evidence.OTHER_INPUT
        if not is_shown:
            return Evidence.NONE
        # An unknown layer may do more on one side, and positions may be repeated along the batch.
        is_telling = is_known and unit.layer.kind != "embedding"
        return Evidence.OTHER_INPUT if is_telling else Evidence.NONE

    def _input_size(self, saved: Unit) -> int | None:
        index = self._record.input_of(saved)
        return None if index is None else self._record.activation(index).size

    def _resized(self, saved: Unit) -> Iterator[tuple[Sizes, ...]]:
        """Yields the other sizes that a table, an output layer or a convolution may have."""
        shape = _table_shape(saved)
        if saved.layer.kind in CONVOLUTIONS and saved.is_surplus:
            outputs, *patch = _weight(saved.layer).shape
            yield (tuple(sorted((outputs, math.prod(patch)))),)
        for in_file, in_model in self.table_lengths:
            if shape[:1] == (in_file,):
                yield (tuple(sorted((in_model, shape[1]))),)

    def _ways(self, saved: Unit, unit: Unit) -> list[list[Match]]:
        """Returns the ways in which the tensors of one unit can be those of the other."""
        ours, theirs = saved.layer, unit.layer
        if _table_shape(saved)[:1] + _table_shape(unit)[:1] in self.table_lengths:
            return self._ways_to_resize(saved, unit)
        if ours.kind in CONVOLUTIONS and theirs.kind == "dense" and saved.is_surplus:
            ways_of_patches = _ways_of_patches(ours, theirs) if unit.is_surplus else []
            return [way for way in ways_of_patches if self._pins.allow(ours, theirs, way)]
        if ours.kind == "dense" and theirs.kind == "conv" and saved.is_surplus:
            way = _way_to_pointwise(ours, theirs) if unit.is_surplus and saved.share is None else []
            return [way] if way and self._pins.allow(ours, theirs, way) else []
        if ours.kind and theirs.kind:
            is_alike = (ours.kind, ours.sizes) == (theirs.kind, theirs.sizes)
            matches = match_roles(ours, theirs, "probe") if is_alike else []
            is_sound = matches and all(map(self._fits, matches))
            return [matches] if is_sound and self._pins.allow(ours, theirs, matches) else []
        is_needed = any(x.layer.kind and not x.is_surplus for x in (saved, unit))
        if is_needed or all_sizes(ours) != all_sizes(theirs):
            return []
        ways = (
            way
            for pairs in _pairings(ours, theirs)
            for way in product(*map(self._axis_orders, pairs))
        )
        allowed = (
            way for way in islice(ways, _MOST_WAYS**3) if self._pins.allow(ours, theirs, way)
        )
        return list(map(list, islice(allowed, _MOST_WAYS)))

    def _ways_to_resize(self, saved: Unit, unit: Unit) -> list[list[Match]]:
        """A table may have padding at its end, or a few unused rows before its first position."""
        kinds = {saved.layer.kind, unit.layer.kind}
        if kinds not in ({"embedding"}, {"embedding", None}, {"dense"}):
            return []
        matches = match_roles(saved.layer, unit.layer, "probe")
        more = abs(_table_shape(saved)[0] - _table_shape(unit)[0])
        firsts = [0, more] if more <= _MOST_LEADING_ROWS and "embedding" in kinds else [0]
        ways = ([replace(match, first_row=first) for match in matches] for first in firsts)
        is_allowed = self._pins.allow(saved.layer, unit.layer, matches)
        return [way for way in ways if way and is_allowed and all(map(self._fits, way))]

    def _axis_orders(self, match: Match) -> list[Match]:
        """Returns the match as the layouts give it, and in each other order of axes that fits."""
        if ("float" in match.saved.dtype) != ("float" in match.wanted.dtype):
            return []
        options = [match] if self._fits(match) else []
        ours, theirs = squeezed(match.saved.shape), squeezed(match.wanted.shape)
        if not match.wanted.declared and len(ours) <= 5:
            for axes in islice(permutations(range(len(ours))), len(options), None):
                if tuple(ours[axis] for axis in axes) == theirs:
                    options.append(replace(match, axes=axes))
        return options

    def _fits(self, match: Match) -> bool:
        return not convert(match, self._sides).problem


def is_named(saved: Unit, unit: Unit) -> bool:
    """Returns whether two units have the same name. A mere position is no name."""
    return _spelled(saved) == _spelled(unit) and bool(words(unit.layer.name or unit.layer.title))


def ends_alike(saved: Unit, unit: Unit) -> bool:
    """Returns whether one unit has the other's name behind a prefix, such as "backbone."."""
    shorter, longer = sorted((x.layer.name for x in (saved, unit)), key=len)
    return len(words(shorter)) > 1 and spelling(longer).endswith(f".{spelling(shorter)}")


def _spelled(unit: Unit) -> str:
    return spelling((unit.layer.name or unit.layer.title).replace("[", ".").replace("]", ""))


def _places_in_families(units: Sequence[Unit]) -> dict[Unit, tuple[int, int]]:
    families: dict[Family, list[Unit]] = {}
    for unit in sorted(units, key=lambda unit: unit.indices):
        families.setdefault(unit.family, []).append(unit)
    return {x: (place, len(each)) for each in families.values() for place, x in enumerate(each)}


def _table_shape(unit: Unit) -> Sizes:
    """Returns the shape of a unit's one matrix, or () if it has none or several."""
    matrices = [piece.shape for piece in unit.layer.pieces if len(piece.shape) == 2]
    return matrices[0] if len(matrices) == 1 and unit.share is None else ()


def _table_lengths(in_file: Sequence[Unit], in_model: Sequence[Unit]) -> Iterator[tuple[int, int]]:
    """Pairs the tables that nothing on the other side fits, each with the nearest in length."""
    sides = in_file, in_model
    counts = [Counter(x.sizes for unit in side for x in unit.layer.pieces) for side in sides]
    ours, theirs = (
        [
            x
            for x in side
            if x.layer.kind in ("embedding", None) and _table_shape(x) and not x.is_member
            if surplus[tuple(sorted(_table_shape(x)))]
        ]
        for side, surplus in zip(sides, (counts[0] - counts[1], counts[1] - counts[0]))
    )
    for unit in theirs:
        rows, width = _table_shape(unit)
        shapes = [_table_shape(x) for x in ours if x.layer.kind or unit.layer.kind]
        lengths = [length for length, other in shapes if other == width]
        if lengths:
            yield min(lengths, key=lambda length: abs(length - rows)), rows


def _weight(layer: Layer) -> Piece:
    return max(layer.pieces, key=lambda piece: len(piece.shape))


def _ways_of_patches(convolution: Layer, dense: Layer) -> list[list[Match]]:
    """A convolution whose stride is its size is a dense layer on patches, flattened either way."""
    weight, matches = _weight(convolution), match_roles(convolution, dense, "probe")
    if (weight.shape[0], math.prod(weight.shape[1:])) != _weight(dense).shape:
        return []
    as_held = tuple(range(len(squeezed(weight.shape))))
    channels_last = (0, *as_held[2:], 1) if min(weight.shape[:2]) > 1 else as_held
    orders = dict.fromkeys([channels_last, as_held])
    return [[replace(x, axes=y) if x.saved is weight else x for x in matches] for y in orders]


def _way_to_pointwise(dense: Layer, convolution: Layer) -> list[Match]:
    """A convolution of size 1 is a dense layer on the channels."""
    weight, shape = _weight(dense), _weight(convolution).shape
    if shape[:2] != weight.shape or math.prod(shape[2:]) > 1:
        return []
    as_held = tuple(range(len(squeezed(shape))))
    matches = match_roles(dense, convolution, "probe")
    return [replace(x, axes=as_held) if x.saved is weight else x for x in matches]


def _rows_to_add(in_file: Sequence[Unit], in_model: Sequence[Unit]) -> Iterator[tuple[Unit, Piece]]:
    """A table with one row, as for a single type of token, adds the same to every position.

    If the model has no such table, its row goes into the shortest other one beside it.
    """
    tables = [x for x in in_file if x.layer.kind == "embedding" and not x.layer.pieces[0].left_out]
    kept = {x.layer.pieces[0].shape for x in in_model}
    for single in (x.layer.pieces[0] for x in tables if x.layer.pieces[0].shape[0] == 1):
        container = single.layer.rpartition(".")[0]
        beside = [
            x
            for x in tables
            if x.layer.name.rpartition(".")[0] == container and len(x.layer.pieces[0].keys) < 2
            if _table_shape(x)[0] > 1 and _table_shape(x)[1:] == single.shape[1:]
        ]
        if beside and single.shape not in kept:
            yield min(beside, key=_table_shape), single


def _pairings(saved: Layer, wanted: Layer) -> Iterator[list[Match]]:
    """Yields the ways to pair tensors of equal sizes: first by their names, or by their order."""
    ours, theirs = ([x for x in side.pieces if not x.is_optional] for side in (saved, wanted))
    rank = {spelling(x.role): index for index, x in enumerate(theirs)}
    if rank.keys() == {spelling(x.role) for x in ours}:
        ours.sort(key=lambda x: rank[spelling(x.role)])
    groups = [
        [
            [Match(a, b, "probe") for a, b in zip(order, (x for x in theirs if x.sizes == sizes))]
            for order in islice(permutations(x for x in ours if x.sizes == sizes), _MOST_WAYS)
        ]
        for sizes in dict.fromkeys(x.sizes for x in ours)
    ]
    return ([match for group in each for match in group] for each in product(*groups))
