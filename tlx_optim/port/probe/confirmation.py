"""Tests what a pass that agrees has really shown: would other weights have agreed too?

Blocks are alike, so each test is made once for a family of layers, and not for each of them.
"""

from collections.abc import Iterator, Sequence
from functools import cache

from tlx_optim.port.matches import Match
from tlx_optim.port.probe.candidates import Candidate
from tlx_optim.port.probe.moves import SearchMove, holders_of, swap
from tlx_optim.port.probe.search import Search
from tlx_optim.port.probe.trial import Trial
from tlx_optim.port.probe.units import Unit, is_weight_or_bias, may_hold_experts

#: How many rivals are swapped in to test a match. Each should make the models differ.
_COUNTER_TESTS = 3
#: By what factor a difference must have been noticed after its layer, had it been a mistake.
_MARGIN = 3


class Confirmation:
    """The tests of one pass that agrees."""

    def __init__(self, search: Search, trial: Trial) -> None:
        self._search, self._trial, self._candidates = search, trial, search.setup.candidates
        self._holders = holders_of(trial)
        self._perturbed = cache(lambda units: search.run(trial.options, perturbed=set(units)))
        #: The units whose own output has agreed.
        self._seen = {
            unit
            for place, row in enumerate(trial.rows)
            if row.error is not None and not row.differs
            for unit in trial.units_at(place)
            if unit.layer.kind or len(trial.units_at(place)) == 1
        }

    def unjustified_boundaries(self) -> set[str]:
        """Returns the owners whose output differs, where nothing after them would have shown it."""
        trial, owners, tested = self._trial, set(), set()
        for place, row in enumerate(trial.rows):
            units = tuple(trial.units_at(place))
            if row.is_boundary and units[0].family not in tested:
                tested.add(units[0].family)
                perturbed = self._perturbed(units)
                effect = 0 if perturbed.agrees else perturbed.rows[-1].error or 0
                if effect * min(row.error or 0, 1) < _MARGIN * row.limit:
                    owners.add(trial.calls[place].owner)
        return owners

    def of_matches(self) -> tuple[set[Unit], set[Unit]]:
        """Returns the units whose match nothing supports, and those that were not reached."""
        unconfirmed, unreached, confirmed = set[Unit](), set[Unit](), set[object]()
        groups = sorted(self._groups(), key=lambda units: units[0] not in self._seen)
        for units in groups:
            if units[0] in self._trial.unchecked or not self._is_reached(units):
                unreached.update(units)
            is_counterpart = self._candidates.are_counterparts(
                self._option(units[0]).saved, units[0]
            )
            if units[0] not in self._seen and is_counterpart and self._link(units[0]) in confirmed:
                continue  # An expert that got no token follows its siblings.
            doubtful = self._doubtful(units)
            unconfirmed |= doubtful
            confirmed |= set() if doubtful else {self._link(units[0])}
        return unconfirmed, unreached

    def ignored_tensors(self) -> Iterator[tuple[tuple[Unit, ...], Match]]:
        """Yields the tensors that change nothing although their layer agrees, each with its units.

        An output that agrees shows nothing of a bias that is still 0, or of a token for training.
        """
        search, trial = self._search, self._trial
        errors = [(row.input_error, row.error) for row in trial.rows]
        # Inside attention a tensor may rightly change nothing, as a key's bias does.
        for units in (x for x in self._groups() if x[0] in self._seen and x[0].has_output):
            choice = trial.choices[units[0]]
            is_own = self._candidates.is_its_own(choice.option, units[0])
            for match in (x for x in choice.matches if not x.wanted.buffer and len(x.terms) < 2):
                is_hidden = not (is_weight_or_bias(match.saved) or is_weight_or_bias(match.wanted))
                if is_hidden or (not is_own and search.setup.weights.is_constant(match.saved)):
                    other = search.run(trial.options, perturbed_tensor=match.wanted.entry.name)
                    if [(row.input_error, row.error) for row in other.rows] == errors:
                        yield units, match

    def _groups(self) -> list[tuple[Unit, ...]]:
        """Returns the units in groups, for each of which one test will do."""
        trial, groups = self._trial, dict[object, list[Unit]]()
        # The last layers may be heads that the result does not use.
        last = list(trial.choices)[-_COUNTER_TESTS:] if trial.has_checked_the_result else []
        self._last = set(last)
        for unit, choice in trial.choices.items():
            state = unit in self._seen, choice.is_called, unit in trial.unchecked
            alone = unit if unit in last and unit in self._seen else None
            key = (
                self._link(unit),
                len(self._rivals(unit)),
                self._is_vouched_for(unit),
                state,
                alone,
            )
            groups.setdefault(key, []).append(unit)
        return list(map(tuple, groups.values()))

    def _is_reached(self, units: tuple[Unit, ...]) -> bool:
        if units[0] in self._seen:
            return not any(may_hold_experts(x.entry) for x in units[0].layer.pieces)
        unit, saved = units[0], self._option(units[0]).saved
        if all(piece.is_optional or piece.is_loose_buffer for piece in unit.layer.pieces):
            return True  # These are no weights.
        # A router may pass over any one of them, so what holds for one says nothing of the next.
        is_unseen = unit not in self._trial.same_inputs
        is_dense = unit.rows and self._candidates.has_siblings(unit)
        if is_unseen and (is_dense or any(x.input is None for x in (unit, saved))):
            return False
        return not self._perturbed(self._tested(units)).agrees

    def _doubtful(self, units: tuple[Unit, ...]) -> set[Unit]:
        """Returns the units that might as well have other weights."""
        trial, unit, choice = self._trial, units[0], self._trial.choices[units[0]]
        rivals = self._rivals(unit)
        if self._candidates.is_its_own(choice.option, unit):
            return set()
        if not self._is_vouched_for(unit):
            may_be_unused = unit in self._last or not (unit in self._seen and unit.layer.kind)
            needs_test = may_be_unused or len(rivals) > _COUNTER_TESTS
            if unit in trial.unchecked or (
                needs_test and self._perturbed(self._tested(units)).agrees
            ):
                return set(units)
        doubtful = set()
        for other in rivals[:_COUNTER_TESTS]:
            move = SearchMove(
                False, 0, swap(trial, self._holders, unit, other), unit not in self._seen
            )
            swapped = self._search.run(move.applied(trial))
            is_another = swapped.options != trial.options
            if swapped.agrees and is_another and swapped.choices.keys() == trial.choices.keys():
                doubtful |= {*units, self._holders.get(other.saved, unit)}
        return doubtful

    def _tested(self, units: tuple[Unit, ...]) -> tuple[Unit, ...]:
        return units[:1] if units[0] in self._seen else units

    def _rivals(self, unit: Unit) -> Sequence[Candidate]:
        choice = self._trial.choices[unit]
        if self._is_vouched_for(unit):
            return [x for x in choice.others if x.saved is choice.option.saved]
        if not self._candidates.are_counterparts(choice.option.saved, unit):
            return choice.others
        return [
            x
            for x in choice.others
            if self._candidates.are_counterparts(x.saved, unit)
            or not self._candidates.has_siblings(x.saved)
        ]

    def _is_vouched_for(self, unit: Unit) -> bool:
        """Returns whether `names=`, or the two layers' own names, pair the unit with its match."""
        is_pinned = unit.layer in self._search.setup.pins.layers
        return is_pinned or self._trial.choices[unit].goes_by_name(unit)

    def _option(self, unit: Unit) -> Candidate:
        return self._trial.choices[unit].option

    def _link(self, unit: Unit) -> object:
        option = self._option(unit)
        return unit.family, option.saved.family, option.way
