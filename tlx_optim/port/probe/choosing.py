"""Chooses, for each unit of the model, the unit of the file whose weights it tries in one pass."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from tlx_optim.layers.layout import swap_inputs
from tlx_optim.layers.roles import CONVOLUTIONS, ELEMENTWISE
from tlx_optim.port.matches import Match
from tlx_optim.port.pieces import Layer, Piece
from tlx_optim.port.probe import activations
from tlx_optim.port.probe.candidates import (
    Candidate,
    Candidates,
    Evidence,
    Recording,
    Seen,
    ends_alike,
    is_named,
)
from tlx_optim.port.probe.units import Family, Unit
from tlx_optim.port.repairs import NO_REPAIR, Repair

_AFTER_A_FLATTEN = ("dense", *ELEMENTWISE)

#: The candidate that each unit of the model is to try.
Picks = Mapping[Unit, Candidate]


class Choice(NamedTuple):
    """The candidate that a unit of the model took in one pass, and the others that it had."""

    option: Candidate
    others: list[Candidate]
    evidence: Evidence
    is_called: bool
    #: When the first of its options came up. Layers that compete for the same ones share this.
    since: int
    matches: list[Match]

    def goes_by_name(self, unit: Unit) -> bool:
        """Returns whether the names pair the two. One may have a prefix, if no rival fits too."""
        saved = self.option.saved
        alike = {x.saved for x in (self.option, *self.others) if ends_alike(x.saved, unit)}
        return is_named(saved, unit) or alike == {saved}


class _Lesson(NamedTuple):
    """What a unit chose, in terms that hold for its sibling in the next block too."""

    family: Family
    #: Which of the options from that family it was.
    place: int
    repair: Repair


class Chooser:
    """Makes the choices of one pass. A unit with no pick follows the last one of its family.

    A unit that has not been called holds a provisional choice, until one that is called needs it.
    """

    def __init__(self, record: Recording, candidates: Candidates, picks: Picks) -> None:
        self.choices: dict[Unit, Choice] = {}
        self._record, self._candidates, self._picks = record, candidates, picks
        #: The layers of the file that the called units have, and those that any unit has.
        self._taken: dict[Layer, int] = {}
        self._held: dict[Layer, int] = {}
        self._provisional: dict[Layer, Unit] = {}
        self._offered: dict[Unit, int] = {}
        self._clock = count()
        self._lessons: dict[object, _Lesson] = {}
        #: What is added to the weight of a norm, by the classes of the file's and the model's.
        self._shifts: dict[tuple[str, str], int] = {}
        #: The last outputs that differed, as profiles, with the indices of the recorded ones.
        self._stand_ins: deque[tuple[np.ndarray, int]] = deque(maxlen=4)
        #: Each bias that the model has no place for, by the index of its layer's recorded output.
        self._dropped_biases: dict[int | None, Piece] = {}

    def stands_for(self, output: np.ndarray, index: int) -> None:
        """Notes that an output which differs is the model's form of the activation `index`."""
        self._stand_ins.append((activations.profile(output), index))

    def is_folded(self, unit: Unit) -> bool:
        """Returns whether a fold gives the unit another output than the file's, on purpose."""
        choice = self.choices[unit]
        return self._dropped_bias(choice) is not None or any(x.plus for x in choice.matches)

    def choose(
        self, unit: Unit, inputs: list[np.ndarray] | None, tolerance: float, slack: float
    ) -> None:
        """Chooses for `unit`. `inputs` is None without a call. Inputs within `slack` are equal."""
        if earlier := self.choices.pop(unit, None):
            del (
                self._provisional[earlier.option.saved.layer],
                self._held[earlier.option.saved.layer],
            )
        candidates, is_called, value = self._candidates, inputs is not None, input_of(unit, inputs)
        taken, last = (
            self._taken if is_called else self._held,
            next(reversed(self._taken.values()), -1),
        )
        evidence, units = candidates.plausible(
            unit, is_called, self._seen(value, slack), taken, last
        )
        options = [Candidate(x, way) for x in units for way in range(len(candidates.ways(x, unit)))]
        if not options:
            return
        option = self._option(unit, options)
        saved, now = option.saved, next(self._clock)
        if holder := self._provisional.pop(saved.layer, None):
            del self.choices[holder]
        self._held[saved.layer] = candidates.place[saved]
        if is_called:
            self._taken[saved.layer] = candidates.place[saved]
            now = min(self._offered.setdefault(each, now) for each in units)
        else:
            self._provisional[saved.layer] = unit
        others = [each for each in options if each[:2] != option[:2]]
        matches = self._matches(unit, option, value, tolerance)
        self.choices[unit] = choice = Choice(option, others, evidence, is_called, now, matches)
        if bias := self._dropped_bias(choice):
            self._dropped_biases[self._record.output_of(saved)] = bias

    def _seen(self, value: np.ndarray | None, slack: float) -> Seen | None:
        if value is None:
            return None
        profile = activations.profile(value)
        same = self._record.inputs_like(profile, slack)
        same += [index for output, index in self._stand_ins if np.array_equal(output, profile)]
        return Seen(value.size, dict.fromkeys(same))

    def _option(self, unit: Unit, options: list[Candidate]) -> Candidate:
        """A model's blocks are alike, so what was right in the last is the first guess in this."""
        option, keys = self._picks.get(unit), [(unit.family, len(options)), unit.family]
        if option is None or option._replace(repair=NO_REPAIR) not in options:
            lesson = next((self._lessons[key] for key in keys if key in self._lessons), None)
            alike = [x for x in options if lesson and x.saved.family == lesson.family]
            if lesson and alike:
                option = alike[min(lesson.place, len(alike) - 1)]._replace(repair=lesson.repair)
            else:
                shift = self._shifts.get(_classes(options[0].saved, unit), 0)
                option = options[0]._replace(repair=Repair(shift=shift))
        # A repair that came with a swap may not suit this pair: only shares lie head by head.
        sides = zip((option.saved, unit), option.repair.heads)
        in_file, in_model = (n if x.share is not None and not x.rows % n else 1 for x, n in sides)
        option = option._replace(repair=option.repair._replace(heads=(in_file, in_model)))
        alike = [x[:2] for x in options if x.saved.family == option.saved.family]  # type: ignore[misc]
        lesson = _Lesson(option.saved.family, alike.index(option[:2]), option.repair)  # type: ignore[arg-type]
        self._lessons.update(dict.fromkeys(keys, lesson))
        self._shifts[_classes(option.saved, unit)] = option.repair.shift
        return option

    def _matches(
        self, unit: Unit, option: Candidate, value: np.ndarray | None, tolerance: float
    ) -> list[Match]:
        """Returns the candidate's matches with its repair, reordered to suit the input `value`."""
        matches, index = (
            self._candidates.ways(option.saved, unit)[option.way],
            self._record.input_of(option.saved),
        )
        if option.repair != NO_REPAIR:
            scale = scale_of(matches)
            unshifted = option.repair._replace(shift=0)
            matches = [
                replace(x, repair=option.repair if x is scale else unshifted) for x in matches
            ]
        if option.saved in self._candidates.rows_to_add:
            return [replace(x, plus=self._candidates.rows_to_add[option.saved]) for x in matches]
        bias = None if index is None else self._dropped_biases.get(index)
        if bias and unit.layer.kind == "batch_norm":
            return [
                replace(x, less=bias)
                if (x.saved.role, x.saved.shape) == ("mean", bias.shape)
                else x
                for x in matches
            ]
        may_follow_a_flatten = option.saved.layer.kind and unit.layer.kind in _AFTER_A_FLATTEN
        if value is None or index is None or option.repair.rope or not may_follow_a_flatten:
            return matches
        outer = activations.flatten_order(self._record.activation(index), value, tolerance)
        return _after_flatten(matches, outer, value.shape[-1]) if outer else matches

    def _dropped_bias(self, choice: Choice) -> Piece | None:
        """Returns the file's bias, if the model's layer has none and a batch norm follows."""
        saved = choice.option.saved
        if saved.layer.kind not in ("dense", *CONVOLUTIONS) or saved.share is not None:
            return None
        if not self._candidates.feeds_a_batch_norm(saved):
            return None
        matched = {match.saved.name for match in choice.matches}
        unused = (x for x in saved.layer.pieces if x.role == "bias" and x.name not in matched)
        return next(unused, None)


def input_of(unit: Unit, inputs: list[np.ndarray] | None) -> np.ndarray | None:
    """Returns which of its owner's inputs a unit reads, or None if that cannot be seen."""
    if inputs is None or unit.input is None or unit.input >= len(inputs):
        return None
    return inputs[unit.input]


def scale_of(matches: list[Match]) -> Match | None:
    """Returns the match of the weight of what may be a norm: a layer with no matrix."""
    if any(len(x.saved.sizes) > 1 and x.saved.kind not in ELEMENTWISE for x in matches):
        return None
    weights = (x for x in matches if "weight" in (x.saved.role, x.wanted.role))
    return next(weights, matches[0] if not matches[0].saved.kind else None)


def in_the_models_order(
    expected: np.ndarray, unit: Unit, choice: Choice, is_input: bool
) -> np.ndarray:
    """Reorders a recorded input or output as the choice's weights are reordered."""
    rope, is_dense = choice.option.repair.rope, bool(unit.rows or choice.option.saved.rows)
    outer = next((match.outer for match in choice.matches if match.outer), None)
    if outer and (is_input or not is_dense) and expected.shape[-1] % outer == 0:
        return swap_inputs(expected, outer)
    return rope.reordered(expected) if rope and not (is_input and is_dense) else expected


def _classes(saved: Unit, unit: Unit) -> tuple[str, str]:
    return saved.layer.pieces[0].layer_type, unit.layer.pieces[0].layer_type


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
