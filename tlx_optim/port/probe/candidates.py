"""Chooses, for each unit of the model, the unit of the file whose weights it tries in one pass."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from itertools import compress, count, islice, permutations, product
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.metadata import activation_key
from tlx_optim.layers.layout import swap_inputs
from tlx_optim.layers.roles import ELEMENTWISE
from tlx_optim.port.conversion import convert, squeezed
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.matches import Match, Sides, match_roles
from tlx_optim.port.names import spelling, words
from tlx_optim.port.pieces import Layer
from tlx_optim.port.probe import activations
from tlx_optim.port.probe.recording import has_constant_batch
from tlx_optim.port.probe.units import PinnedLayers, Unit, all_sizes

_MOST_WAYS = 8
_AFTER_A_FLATTEN = ("dense", *ELEMENTWISE)


class Evidence(IntEnum):
    """What speaks for or against two units being the same, from the best evidence to the worst."""

    SAME_INPUT = 0
    NONE = 1  # One side does not show this layer's input.
    OTHER_INPUT = 2
    CALLED_ON_ONE_SIDE = 3


#: How many layers to try on such evidence. With another input, no weights could help.
_WORTH_TRYING = {Evidence.NONE: 4, Evidence.OTHER_INPUT: 1, Evidence.CALLED_ON_ONE_SIDE: 3}


class Candidate(NamedTuple):
    """A unit of the file, and one way to match its tensors with those of the model's unit."""

    saved: Unit
    way: int = 0  # An index into what `Candidates.ways` returns.


class Candidates:
    """The file's units, with their recorded inputs and outputs. All passes share this."""

    def __init__(
        self, file: WeightFile, units: Sequence[Unit], pins: PinnedLayers, sides: Sides
    ) -> None:
        record = file.metadata.probe
        if record is None:
            raise ValueError(
                "it holds no record of a probe. Load it into the model that it is from, and save "
                "that with tlx_optim.save(..., probe=)"
            )
        self._calls = {call.layer: call for call in record.calls}
        self._pins, self._sides = pins, sides
        order = {name: index for index, name in enumerate(self._calls)}
        saved = sorted(units, key=lambda unit: order.get(unit.layer.owner, len(order)))
        self.place = {unit: index for index, unit in enumerate(saved)}
        self.activation = cache(lambda index: file.array(activation_key(index)))
        #: What the saved model's probe returned.
        self.result = list(map(self.activation, record.result))
        self.is_batch_constant = has_constant_batch(
            record.calls, sides.saved.entries, self.activation
        )
        self.has_gradients = bool(record.gradients)
        inputs = sorted({index for call in record.calls for index in call.inputs})
        self._profiles = {index: activations.profile(self.activation(index)) for index in inputs}
        self._stack = np.array(list(self._profiles.values()))
        self.ways = cache(self._ways)
        self._fit = cache(lambda unit: list(self._fitting(unit)))
        self._by_sizes: dict[object, list[Unit]] = {}
        for unit in saved:
            for sizes in {unit.layer.sizes, all_sizes(unit.layer)}:
                self._by_sizes.setdefault(sizes, []).append(unit)

    def input_of(self, saved: Unit) -> int | None:
        """Returns the index of the activation that a unit of the file got as its input."""
        call = self._calls.get(saved.layer.owner)
        return call.inputs[saved.input] if call and saved.input < len(call.inputs) else None

    def output_of(self, saved: Unit) -> np.ndarray | None:
        call = self._calls.get(saved.layer.owner)
        if not (call and call.outputs and saved.has_output):
            return None
        output = self.activation(call.outputs[0])
        return output[..., saved.columns] if saved.columns else output

    def plausible(
        self,
        unit: Unit,
        is_called: bool,
        value: np.ndarray | None,
        taken: dict[Layer, int],
        tolerance: float,
    ) -> tuple[Evidence, list[Unit]]:
        """Returns the best evidence, and the units that have it and are not `taken`, best first.

        `value` is the input that `unit` is about to get, or None if that cannot be seen.
        """
        same = None
        if value is not None and self._profiles:
            gaps = activations.profile_gaps(self._stack, activations.profile(value))
            same = set(compress(self._profiles, gaps <= tolerance))
        last = next(reversed(taken.values()), -1)
        found: dict[Evidence, list[Unit]] = {evidence: [] for evidence in Evidence}
        for saved in self._fit(unit):
            if saved.layer not in taken:
                found[self._evidence(unit, saved, is_called, same, taken)].append(saved)
        best = min((evidence for evidence in found if found[evidence]), default=Evidence.NONE)
        likely = []
        for evidence in found:
            # Without good evidence for any unit, a few with worse evidence are tried too.
            if evidence == best or Evidence.OTHER_INPUT <= best < evidence:
                # With nothing else to go by, the likeliest is the one after the last match.
                start = last + 1 if evidence == Evidence.NONE and unit.layer.kind else 0
                found[evidence].sort(key=partial(self._rank, unit, start))
                likely += found[evidence][: _WORTH_TRYING.get(evidence)]
        return best, likely

    def is_its_own(self, option: Candidate, unit: Unit) -> bool:
        """Returns whether the candidate is the same layer of the same class, taken as it is."""
        matches = self.ways(option.saved, unit)[option.way]
        return self._sides.same_framework and all(
            (x.saved.name, x.saved.layer_type, x.axes) == (x.wanted.name, x.wanted.layer_type, None)
            for x in matches
        )

    def _rank(self, unit: Unit, start: int, saved: Unit) -> tuple[bool, int]:
        return not is_named(saved, unit), (self.place[saved] - start) % len(self.place)

    def _fitting(self, unit: Unit) -> Iterator[Unit]:
        sizes = unit.layer.sizes, all_sizes(unit.layer)
        for saved in dict.fromkeys(x for each in sizes for x in self._by_sizes.get(each, ())):
            # Two attention layers agree on which of their parts is the query.
            is_same_part = len(unit.earlier) == len(saved.earlier)
            if (is_same_part or unit.siblings != saved.siblings) and self.ways(saved, unit):
                yield saved

    def _evidence(
        self,
        unit: Unit,
        saved: Unit,
        is_called: bool,
        same: set[int] | None,
        taken: Collection[Layer],
    ) -> Evidence:
        """`same` has the recorded activations that equal the unit's input, if that is seen."""
        is_known = unit.layer.kind and saved.layer.kind
        if not is_called and is_named(saved, unit):
            return Evidence.NONE
        if is_known and is_called != (saved.layer.owner in self._calls):
            return Evidence.CALLED_ON_ONE_SIDE
        index = self.input_of(saved)
        if index is None:
            is_next = all(layer in taken for layer in saved.earlier)
            return Evidence.NONE if is_next else Evidence.OTHER_INPUT
        if same is None:
            return Evidence.NONE
        if index in same:
            return Evidence.SAME_INPUT
        # An unknown layer may do more on one side, and positions may be repeated along the batch.
        is_telling = is_known and unit.layer.kind != "embedding"
        return Evidence.OTHER_INPUT if is_telling else Evidence.NONE

    def _ways(self, saved: Unit, unit: Unit) -> list[list[Match]]:
        """Returns the ways in which the tensors of one unit can be those of the other."""
        ours, theirs = saved.layer, unit.layer
        if ours.kind and theirs.kind:
            matches = match_roles(ours, theirs, "probe") if ours.kind == theirs.kind else []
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
    ours, theirs = (x.layer.name or x.layer.title for x in (saved, unit))
    return spelling(ours) == spelling(theirs) and bool(words(theirs))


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


class Choice(NamedTuple):
    """The candidate that a unit of the model took in one pass, and the others that it had."""

    option: Candidate
    others: list[Candidate]
    evidence: Evidence
    is_called: bool
    #: When the first of its options came up. Layers that compete for the same ones share this.
    since: int
    matches: list[Match]
    input_gap: float | None


class Chooser:
    """Makes the choices of one pass.

    A unit that has not been called holds a provisional choice, until one that is called needs it.
    """

    def __init__(self, candidates: Candidates, preferred: Mapping[Unit, Candidate]) -> None:
        self.choices: dict[Unit, Choice] = {}
        self._candidates, self._preferred = candidates, preferred
        self._taken: dict[Layer, int] = {}
        self._provisional: dict[Layer, Unit] = {}
        self._offered: dict[Unit, int] = {}
        self._clock = count()
        #: Which candidate, by its index, was last taken in each kind of situation.
        self._last_taken: dict[object, int] = {}

    def choose(
        self, unit: Unit, inputs: list[np.ndarray] | None, tolerance: float, slack: float
    ) -> None:
        """Chooses for `unit`. `inputs` is None without a call. Inputs within `slack` are equal."""
        if earlier := self.choices.pop(unit, None):
            del self._provisional[earlier.option.saved.layer]
        candidates, is_called = self._candidates, inputs is not None
        value = inputs[unit.input] if inputs and unit.input < len(inputs) else None
        taken = self._taken if is_called else dict.fromkeys(self._provisional, -1) | self._taken
        evidence, layers = candidates.plausible(unit, is_called, value, taken, slack)
        options = [
            Candidate(x, way) for x in layers for way in range(len(candidates.ways(x, unit)))
        ]
        if not options:
            return
        # A model's blocks are alike, so what was right in the last is the first guess in this one.
        situation = (unit.layer.sizes, evidence, len(options))
        option = self._preferred.get(unit)
        if option not in options:
            option = options[self._last_taken.get(situation, 0)]
        self._last_taken[situation] = options.index(option)
        saved, now = option.saved, next(self._clock)
        if holder := self._provisional.pop(saved.layer, None):
            del self.choices[holder]
        if is_called:
            self._taken[saved.layer] = candidates.place[saved]
            now = min(self._offered.setdefault(each, now) for each in layers)
        else:
            self._provisional[saved.layer] = unit
        others = [each for each in options if each != option]
        given = self._given(unit, option, value, tolerance)
        self.choices[unit] = Choice(option, others, evidence, is_called, now, *given)

    def _given(
        self, unit: Unit, option: Candidate, value: np.ndarray | None, tolerance: float
    ) -> tuple[list[Match], float | None]:
        """Returns the matches, reordered to suit this input, and its gap to the recorded one."""
        matches = self._candidates.ways(option.saved, unit)[option.way]
        index = self._candidates.input_of(option.saved)
        if value is None or index is None:
            return matches, None
        expected = self._candidates.activation(index)
        may_follow_a_flatten = option.saved.layer.kind and unit.layer.kind in _AFTER_A_FLATTEN
        outer = may_follow_a_flatten and activations.flatten_order(expected, value, tolerance)
        if outer:
            matches = _after_flatten(matches, outer, value.shape[-1])
            expected = swap_inputs(expected, outer)
        gap = activations.gap(expected, value, tolerance)
        if gap.is_conclusive:
            return matches, gap.largest
        # One model may pad before a convolution, and the other in it.
        profiles = map(activations.profile, (expected, value))
        return matches, float(activations.profile_gaps(*profiles))


def _after_flatten(matches: list[Match], outer: int, size: int) -> list[Match]:
    """Returns `matches` for a layer whose `size` inputs come in another order."""
    if any(x.saved.channels or x.wanted.channels for x in matches):
        return matches
    return [
        replace(x, outer=outer)
        if x.saved.shape[-1:] == (size,) and (x.saved.kind != "dense" or x.saved.is_dense_weight)
        else x
        for x in matches
    ]
