"""What to change after a pass has failed: two layers change places, or some are repaired."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from tlx_optim.port.names import spelling
from tlx_optim.port.probe.candidates import Candidate, Evidence
from tlx_optim.port.probe.choosing import Picks, scale_of
from tlx_optim.port.probe.trial import Trial
from tlx_optim.port.probe.units import Cuts, Family, Unit
from tlx_optim.port.repairs import Rope


class SearchMove(NamedTuple):
    """New picks for a few units. The likely moves are tried first, and of those the latest."""

    is_unlikely: bool
    #: When the choices that it changes came up.
    since: int
    picks: Picks
    #: Whether the later units of their families are to follow them, in place of their own picks.
    is_for_families: bool = False

    def applied(self, trial: Trial) -> Picks:
        result, followers = {}, set[Family]()
        for unit, choice in trial.choices.items():
            if unit in self.picks:
                result[unit] = self.picks[unit]
                followers |= {unit.family} if self.is_for_families else set()
            elif unit.family not in followers:
                result[unit] = choice.option
        return result


def moves_after(trial: Trial, head_numbers: Collection[int]) -> Iterator[SearchMove]:
    """Yields the moves that may take the next pass further than `trial`."""
    yield from _shifts(trial)
    holders = holders_of(trial)
    firsts = _first_of_last_rivals(trial)
    for unit, choice in reversed(trial.choices.items()):
        for other in choice.others:
            saved = choice.option.saved
            if unit in firsts and (other.saved is saved or other.saved.family != saved.family):
                yield SearchMove(False, choice.since, swap(trial, holders, unit, other), True)
            yield SearchMove(True, choice.since, swap(trial, holders, unit, other))
    projections, norms = _last_projections(trial)
    yield from _interleavings(trial, projections, head_numbers)
    if shares := [x for x in _differing_shares(trial) if x not in projections]:
        yield from _interleavings(trial, shares, head_numbers)
    yield from _alternating_experts(trial)
    yield from _ropes(trial, projections, norms, head_numbers)


def holders_of(trial: Trial) -> dict[Unit, Unit]:
    """Returns the model's unit for each unit of the file that one has taken."""
    return {choice.option.saved: unit for unit, choice in trial.choices.items()}


def swap(trial: Trial, holders: Mapping[Unit, Unit], unit: Unit, option: Candidate) -> Picks:
    """Gives `unit` the option, and its holder that of `unit`. Repairs move with the options."""
    old, holder = trial.choices[unit].option, holders.get(option.saved)
    if holder is None:
        return {unit: option}
    repair = trial.choices[holder].option.repair
    return {holder: old._replace(way=0)} | {unit: option._replace(repair=repair)}


def cuts_to_try(trial: Trial) -> Iterator[Cuts]:
    """Yields ways to cut a layer that is fused on both sides, but perhaps in another order.

    Its first share would be as high as the layer after it is wide.
    """
    failed = trial.units_at(trial.passed)
    widths = [x.shape[1] for unit in failed for x in unit.layer.pieces if x.is_dense_weight][:1]
    projections = [x for x in _last_projections(trial)[0] if x.share is None and x.siblings == 1]
    for width, unit in ((x, unit) for x in widths for unit in projections):
        shape = next(piece.shape for piece in unit.layer.pieces if piece.is_dense_weight)
        rest = unit.rows - width
        if rest == width:
            yield {shape: (width, width)}
        if 0 < rest <= 2 * width and rest % 2 == 0:
            yield {shape: (width, rest // 2, rest // 2)}
    for row in range(max(trial.passed - 2, 0), trial.passed):  # Both sides may stack their experts.
        pieces = [x for unit in trial.units_at(row) for x in unit.layer.pieces if not x.kind]
        matrices = [x.shape[1:] for x in pieces if len(x.shape) == 3]
        for rows, columns in (x for matrix in matrices for x in (matrix, matrix[::-1])):
            if rows % 2 == 0 and {(rows // 2, columns), (columns, rows // 2)} & set(matrices):
                yield {(rows, columns): (rows // 2, rows // 2)}


def _first_of_last_rivals(trial: Trial) -> set[Unit]:
    """Returns, for each family, the unit from which a change should hold for the rest.

    That is the first of the last block. If no input tells the blocks apart, it is the very first.
    """
    firsts: dict[Family, Unit] = {}
    for unit, choice in trial.choices.items():
        first = firsts.setdefault(unit.family, unit)
        if choice.evidence == Evidence.SAME_INPUT and trial.choices[first].since != choice.since:
            firsts[unit.family] = unit
    return set(firsts.values())


def _shifts(trial: Trial) -> Iterator[SearchMove]:
    """A norm whose input agrees, and whose output does not, may scale by 1 + weight."""
    for row in trial.suspects:
        for unit in trial.units_at(row) if trial.rows[row].has_same_input else ():
            choice = trial.choices[unit]
            if scale_of(choice.matches) is None or trial.calls[row].number:
                continue
            for shift in sorted({1, -1, 0} - {choice.option.repair.shift}, reverse=True):
                option = choice.option._replace(repair=choice.option.repair._replace(shift=shift))
                yield SearchMove(False, len(trial.choices) * 2, {unit: option}, True)


def _last_projections(trial: Trial) -> tuple[list[Unit], list[Unit]]:
    """Returns the last dense layers that shared an input which agreed, and the norms after them."""
    called = [unit for unit, choice in trial.choices.items() if choice.is_called]
    inputs = [trial.same_inputs[x] for x in called if x.rows and x in trial.same_inputs]
    dense = [x for x in called if x.rows and inputs and trial.same_inputs.get(x) == inputs[-1]]
    after = called[called.index(dense[0]) :] if dense else []
    return dense, [unit for unit in after if scale_of(trial.choices[unit].matches)]


def _differing_shares(trial: Trial) -> list[Unit]:
    """Returns the shares of the first fused layer whose input agreed, and whose output did not."""
    units = (x for row in trial.suspects for x in trial.units_at(row) if x in trial.same_inputs)
    shares = [x for x in units if {x.share, trial.choices[x].option.saved.share} != {None}]
    return [x for x in shares if x.rows and trial.same_inputs[x] == trial.same_inputs[shares[0]]]


def _by_likelihood(
    numbers: Mapping[int, Sequence[int]], hints: Collection[int], most: int
) -> list[tuple[int, bool]]:
    """Sorts numbers by how many of the sizes that each implies are hints.

    Each comes with whether it is unlikely, as all but `most` of the best are.
    """
    scores = {number: sum(x in hints for x in implied) for number, implied in numbers.items()}
    ranked = sorted(scores, key=lambda number: (-scores[number], -number))
    return [(x, place >= most or scores[x] < scores[ranked[0]]) for place, x in enumerate(ranked)]


def _divisors(number: int) -> list[int]:
    return [each for each in range(2, number + 1) if number % each == 0]


def _interleavings(
    trial: Trial, dense: Sequence[Unit], hints: Collection[int]
) -> Iterator[SearchMove]:
    """A fused layer may hold its shares head by head, or even row by row."""
    options = {unit: trial.choices[unit].option for unit in dense}
    in_file = [x for x in dense if options[x].saved.share is not None]
    in_model = [x for x in dense if x.share is not None]
    rows = math.gcd(*(unit.rows for unit in {*in_file, *in_model}))
    implied = {heads: (heads, rows // heads) for heads in _divisors(rows)}
    ranked = _by_likelihood(implied, hints, most=4)
    if len({*in_file, *in_model}) == 2 and rows > 1:  # A gate and its values may alternate.
        ranked.insert(0, (rows, False))
    for heads, is_unlikely in ranked:
        for sides in (heads, 1), (1, heads), (heads, heads):
            if (sides[0] > 1 and not in_file) or (sides[1] > 1 and not in_model):
                continue
            picks = {}
            for unit, option in options.items():
                own = sides[0] if unit in in_file else 1, sides[1] if unit in in_model else 1
                picks[unit] = option._replace(repair=option.repair._replace(heads=own))
            yield SearchMove(is_unlikely, trial.choices[dense[0]].since, picks, True)


def _alternating_experts(trial: Trial) -> Iterator[SearchMove]:
    """The gate and the values of experts in one tensor may alternate row by row, biases too."""
    picks = {}
    for unit, choice in trial.choices.items():
        option, sides = choice.option, (choice.option.saved, unit)
        in_file, in_model = (
            x.layer.pieces[0].shape[0] if x.share is not None and not x.layer.kind else 1
            for x in sides
        )
        if choice.is_called and max(in_file, in_model) > 1:
            picks[unit] = option._replace(repair=option.repair._replace(heads=(in_file, in_model)))
    if picks:
        yield SearchMove(False, max(trial.choices[x].since for x in picks), picks, True)


def _ropes(
    trial: Trial, dense: Sequence[Unit], norms: Sequence[Unit], hints: Collection[int]
) -> Iterator[SearchMove]:
    """Yields RoPE's other order for each two of three layers, which may be a query and a key."""
    if not 3 <= len(dense) <= 5:
        return
    options = {unit: trial.choices[unit].option for unit in (*dense, *norms)}
    in_file = sorted(dense, key=lambda unit: _is_no_query_or_key(options[unit].saved))
    for place, (query, key) in enumerate(combinations(in_file, 2)):
        sizes = (x for x in _divisors(math.gcd(query.rows, key.rows)) if x % 2 == 0 and x > 2)
        implied = {size: (size, query.rows // size, key.rows // size) for size in sizes}
        ranked = _by_likelihood(implied, hints, most=2)
        for size, is_unlikely in ranked:
            widths = {size, query.rows, key.rows}
            turned = [query, key]
            turned += [x for x in norms if math.prod(x.layer.pieces[0].shape) in widths]
            parts = dict.fromkeys([size, size // 2, size // 4, size * 3 // 4, *sorted(hints)])
            for part in (x for x in parts if 4 <= x <= size and x % 2 == 0):
                for rope in Rope(size, part, True), Rope(size, part, False):
                    picks = {
                        unit: x._replace(
                            repair=x.repair._replace(rope=rope if unit in turned else None)
                        )
                        for unit, x in options.items()
                    }
                    is_usual = size == ranked[0][0] or 2 * part >= size
                    is_likely = is_usual and not (place or is_unlikely)
                    yield SearchMove(not is_likely, trial.choices[dense[0]].since, picks, True)


def _is_no_query_or_key(saved: Unit) -> tuple[bool, bool, int]:
    name = spelling(saved.layer.name).rpartition(".")[2]
    return name not in ("query", "key", "wq", "wk"), saved.share is None, saved.share or 0
