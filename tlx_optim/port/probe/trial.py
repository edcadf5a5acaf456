"""One forward pass, in which each layer gets its weights as it is called, and is then checked."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.port import settings
from tlx_optim.port.conversion import rows_of
from tlx_optim.port.members import with_layers_unstacked
from tlx_optim.port.pieces import layers_of, pieces_of
from tlx_optim.port.probe import activations, causes
from tlx_optim.port.probe.activations import DEFAULT_TOLERANCE, Gap, Tolerance
from tlx_optim.port.probe.bare_matrices import with_heads_joined, with_rows_apart
from tlx_optim.port.probe.candidates import Candidate, Candidates, Evidence, Recording
from tlx_optim.port.probe.causes import Pair
from tlx_optim.port.probe.choosing import Chooser, Picks, in_the_models_order, input_of
from tlx_optim.port.probe.comparison import LEAST_OF_A_BOUNDARY, OUTPUT, LayerCheck, unexplained
from tlx_optim.port.probe.recording import Arrays, Call
from tlx_optim.port.probe.units import (
    Cuts,
    PinnedLayers,
    Unit,
    copies_of_tied,
    units_of,
    with_experts_apart,
)
from tlx_optim.port.probe.weights import TrialWeights

#: Inputs count as the same up to so many times the tolerance. After a mistake they differ by more,
#: but past _MOST_DRIFT those of different layers could no longer be told apart.
_SLACK, _MOST_DRIFT = 10, 0.05


class SearchSetup:
    """What all the passes of one search share. `cuts` are fused layers to cut on both sides."""

    def __init__(
        self,
        weights: TrialWeights,
        record: Recording,
        names: Mapping[str, str],
        tolerance: float | None,
        cuts: Cuts,
    ) -> None:
        self.weights, self.record, self.probe, self.sides = (
            weights,
            record,
            weights.probe,
            weights.sides,
        )
        sides, every = self.sides, self.probe.contents.entries
        saved = with_layers_unstacked(sides.saved.entries, weights.file.metadata.entries)
        wanted = with_layers_unstacked(sides.wanted.entries, every)
        named = {*names, *names.values()}
        saved, in_model = with_heads_joined(saved, wanted, named)
        wanted, in_file = with_heads_joined(wanted, saved, named)
        cuts = {**in_file, **in_model, **cuts}
        saved, wanted = with_rows_apart(saved, wanted, named), with_rows_apart(wanted, saved, named)
        saved, wanted = with_experts_apart(saved, wanted, named, cuts)
        saved += copies_of_tied(saved, wanted)
        declared = {entry.name for entry in wanted if entry.declared}
        layers = layers_of(pieces_of(saved)), layers_of(pieces_of(wanted, declared))
        self.pins = PinnedLayers(*layers, names)
        self.in_file, self.in_model = units_of(*self.pins.sides, self.pins.layers, cuts)
        self.candidates = Candidates(record, self.in_file, self.in_model, self.pins, sides)
        #: The model's units, by their owner.
        self.units: dict[str, list[Unit]] = {}
        for unit in self.in_model:
            self.units.setdefault(unit.layer.owner, []).append(unit)
        kept = {entry.name for entry in sides.wanted.entries}
        left_alone = [x for x in every if not (x.name in kept or x.buffer)]
        #: The owners that keep some weight of their own, by `skip=`.
        self.skipped = {x.owner_name for x in with_layers_unstacked(left_alone, every)}
        self.tolerance = DEFAULT_TOLERANCE if tolerance is None else Tolerance(tolerance, tolerance)
        self.head_numbers = {*record.described.head_numbers, *self.probe.head_numbers()}
        #: The owners whose outputs must agree, because nothing after them would show a difference.
        self.strict: set[str] = set()


class _PassEnded(BaseException):
    """Ends a pass early, past the `except Exception` of a framework or a model."""


class Trial:
    """Runs one pass, and keeps what it showed. Each unit tries its pick first.

    The `idle` owners are not expected to be called, so they get their weights beforehand.
    The `perturbed` units get wrong weights, to show whether anything after them depends on them.
    A `perturbed_tensor` of the model shows the same of its own layer, which is still checked.
    """

    def __init__(
        self,
        setup: SearchSetup,
        picks: Picks,
        idle: Iterable[str],
        *,
        to_the_end: bool = False,
        perturbed: Collection[Unit] = (),
        perturbed_tensor: str = "",
    ) -> None:
        self._setup, self._chooser = setup, Chooser(setup.record, setup.candidates, picks)
        self._to_the_end, self._perturbed = to_the_end, perturbed
        self._perturbed_tensor = perturbed_tensor
        self._drift, self._is_past_a_skip = 0.0, False
        self._inputs: dict[Call, Arrays] = {}
        self._recorded_inputs_met: set[int | None] = set()
        self.choices = self._chooser.choices
        self.called: set[str] = set()
        self.rows: list[LayerCheck] = []
        #: The call that each row is about. The last row, that of the result, has none.
        self.calls: list[Call] = []
        #: How many checks passed before the first that failed, and the mean error of that one.
        self.passed, self.error = 0, math.inf
        self.agrees = True
        #: The index of the recorded input of each unit whose first input agreed with it.
        self.same_inputs: dict[Unit, int | None] = {}
        #: The layers whose input a skipped layer may have changed.
        self.unchecked: set[Unit] = set()
        self.has_checked_the_result = False
        #: Whether the result agrees only with two axes of one size swapped.
        self.is_result_transposed = False
        for owner in idle:
            self._fill(owner, None)
        with suppress(_PassEnded):
            result = setup.probe.run(self._before, self._after)
            for owner, units in setup.units.items():
                if owner not in self.called and not all(x in self.choices for x in units):
                    self._fill(owner, None)
            if not self._is_past_a_skip:
                self._check_result(result)
        #: The rows that differ, and that nothing after them has cleared. The last one failed.
        self.suspects = unexplained(self.rows)

    @property
    def options(self) -> dict[Unit, Candidate]:
        return {unit: choice.option for unit, choice in self.choices.items()}

    @property
    def progress(self) -> tuple[int, int]:
        """How many checks came before the first that looks wrong, and before its failure began."""
        count = self.suspects[0] if self.suspects else self.passed
        return next((x for x in range(count) if self.rows[x].looks_wrong), count), count

    def units_at(self, row: int) -> list[Unit]:
        """Returns the units with a choice that a row is about."""
        units = self._setup.units[self.calls[row].owner] if row < len(self.calls) else []
        return [unit for unit in units if unit in self.choices]

    @property
    def _limit(self) -> float:
        return self._setup.tolerance.after(self._drift)

    def _before(self, call: Call, inputs: Arrays) -> None:
        self._inputs[call] = inputs
        if not call.number:
            self.called.add(call.owner)
            self._fill(call.owner, inputs)

    def _fill(self, owner: str, inputs: Arrays | None) -> None:
        units, matches = self._setup.units.get(owner, []), []
        for unit in units:
            slack = max(_SLACK * self._limit, 3 * self._drift)
            self._chooser.choose(unit, inputs, self._limit, slack)
            if choice := self.choices.get(unit):
                matches += choice.matches
                is_unsure = self._is_past_a_skip and choice.evidence != Evidence.SAME_INPUT
                if choice.is_called and (is_unsure or owner in self._setup.skipped):
                    self.unchecked.add(unit)
        is_perturbed = any(x in self._perturbed for x in units)
        wrong = [x.wanted.entry.name for x in matches] if is_perturbed else [self._perturbed_tensor]
        self._setup.weights.write(matches, wrong)

    def _after(self, call: Call, outputs: Arrays) -> None:
        setup, inputs, limit = self._setup, self._inputs.pop(call), self._limit
        self._is_past_a_skip |= call.owner in setup.skipped
        every = setup.units.get(call.owner, [])
        units = [unit for unit in every if unit in self.choices]
        if not every or any(unit in self._perturbed for unit in units):
            return
        saved = [self.choices[unit].option.saved for unit in units]
        number = self._recorded_number(units, call, inputs)
        if number and not any(setup.record.call_of(x, number) for x in saved):
            return
        given = {x: pair for x in units if (pair := self._input_pair(x, number, inputs))}
        made = {x: pair for x in units if (pair := self._output_pair(x, number, outputs))}
        if call.number:  # A later call may be one that the saved model does not make.
            made = {unit: pair.inconclusive() for unit, pair in made.items()}
        if self.unchecked.intersection(units):
            made = {}
        worst_input = max(given.values(), key=lambda x: x.gap.largest, default=None)
        worst = max(made.values(), key=lambda x: (x.gap.is_conclusive, x.gap.largest), default=None)
        for unit in given:
            if given[unit].gap.largest <= limit and not call.number:
                self.same_inputs[unit] = setup.record.input_of(self.choices[unit].option.saved)
        indices = {setup.record.input_of(x, number) for x in saved}
        # An embedding starts a branch of its own, and so says nothing about the layers before it.
        is_new = not indices - {None} <= self._recorded_inputs_met or indices == {None}
        self._recorded_inputs_met |= indices
        fault = "" if call.number or setup.weights.keeps_own else _missing_layer(every, units)
        gap = Gap(math.inf, math.inf) if fault else worst and worst.gap
        matches = [match for unit in units for match in self.choices[unit].matches]
        row = LayerCheck(
            layer=owner_title(every[0].layer.pieces[0]),
            call=call.number,
            saved=tuple(dict.fromkeys(owner_title(x.layer.pieces[0]) for x in saved)),
            input_error=worst_input and worst_input.gap.largest,
            error=gap.largest if gap else None,
            limit=limit,
            is_conclusive=bool(gap and gap.is_conclusive),
            is_new=is_new and "embedding" not in {x.layer.kind for x in (*every, *saved)},
            settings=settings.differences(matches),
            fault=fault,
        )
        if row.differs and worst and not fault:
            is_large = LEAST_OF_A_BOUNDARY <= worst.gap.largest < math.inf
            if row.has_same_input and is_large and call.owner not in setup.strict:
                row = row._replace(is_conclusive=False, is_boundary=row.is_conclusive)
            if self.agrees and self._to_the_end:
                row = causes.explained(row, worst_input, worst, matches, setup.weights.file)
        if row.differs or any(map(self._chooser.is_folded, units)):
            self._note_stand_in(saved, number, outputs)
        self.calls.append(call)
        self._check(row, gap)

    def _recorded_number(self, units: Sequence[Unit], call: Call, inputs: Arrays) -> int:
        """Returns which recorded call this is. Models may call a shared layer in other orders."""
        calls = units and self._setup.record.calls.get(
            self.choices[units[0]].option.saved.layer.owner
        )
        for number in (call.number, *range(len(calls))) if calls and len(calls) > 1 else ():
            pair = self._input_pair(units[0], number, inputs)
            if pair and pair.gap.largest <= self._limit:
                return number
        return call.number

    def _note_stand_in(self, saved: Sequence[Unit], number: int, outputs: Arrays) -> None:
        index = self._setup.record.output_of(saved[-1], number) if saved else None
        if outputs and index is not None:
            self._chooser.stands_for(outputs[0], index)

    def _input_pair(self, unit: Unit, number: int, inputs: Arrays) -> Pair | None:
        choice, found = self.choices[unit], input_of(unit, inputs)
        index = self._setup.record.input_of(choice.option.saved, number)
        if found is None or index is None or any(match.less for match in choice.matches):
            return None
        expected = in_the_models_order(self._setup.record.activation(index), unit, choice, True)
        gap = activations.gap(expected, found, self._limit)
        if not gap.is_conclusive:  # One model may pad before a convolution, and the other in it.
            profiles = map(activations.profile, (expected, found))
            gap = gap._replace(largest=float(activations.profile_gaps(*profiles)))
        return Pair(expected, found, gap)

    def _output_pair(self, unit: Unit, number: int, outputs: Arrays) -> Pair | None:
        choice = self.choices[unit]
        saved, heads = choice.option.saved, choice.option.repair.heads
        index = self._setup.record.output_of(saved, number)
        if not (unit.has_output and outputs) or index is None or self._chooser.is_folded(unit):
            return None
        expected = _own_outputs(saved, self._setup.record.activation(index), heads[0])
        found = _own_outputs(unit, outputs[0], heads[1])
        if expected is None or found is None:
            return None
        expected = in_the_models_order(expected, unit, choice, False)
        pair = self._compared(expected, found)
        # An unknown layer may do more on one side.
        return pair if unit.layer.kind and saved.layer.kind else pair.inconclusive()

    def _compared(self, expected: np.ndarray, found: np.ndarray) -> Pair:
        widths = expected.shape[-1:] + found.shape[-1:]
        if widths in self._setup.candidates.table_lengths:  # The logits of a padded vocabulary.
            expected, found = expected[..., : min(widths)], found[..., : min(widths)]
        return Pair(expected, found, activations.gap(expected, found, self._limit))

    def _check_result(self, result: Arrays) -> None:
        expected, fault = self._setup.record.result, ""
        pairs = list(map(self._compared, expected, result))
        worst = max(pairs, key=lambda pair: pair.gap.largest)
        gap = Gap(worst.gap.largest, sum(pair.gap.mean for pair in pairs))
        if len(expected) != len(result) or not all(pair.gap.is_conclusive for pair in pairs):
            shapes = ([x.shape for x in side] for side in (expected, result))
            fault = "the probe's result has the shapes {} in the file and {} here".format(*shapes)
            gap = Gap(math.inf, math.inf)
        self.has_checked_the_result = True
        self.is_result_transposed = any(pair.gap.is_transposed for pair in pairs)
        row = LayerCheck(
            OUTPUT, (OUTPUT,), None, gap.largest, self._limit, fault=fault, is_result=True
        )
        if row.differs and self._to_the_end and not fault:
            row = causes.explained(row, None, worst, [], self._setup.weights.file)
        self._check(row, gap)

    def _check(self, row: LayerCheck, gap: Gap | None) -> None:
        self.rows.append(row)
        if gap and row.is_conclusive:
            self._drift = max(self._drift, min(gap.largest, _MOST_DRIFT))
        if gap and row.fails:
            if self.agrees:
                self.agrees, self.error = False, gap.mean
            if not self._to_the_end:
                raise _PassEnded
        self.passed += self.agrees


def owner_title(entry: Entry) -> str:
    """Returns the name of a tensor's owner, or its class if that is the model itself."""
    return entry.labelled(entry.owner_name) or entry.layer_type


def _own_outputs(unit: Unit, output: np.ndarray, heads: int) -> np.ndarray | None:
    """Returns a share's columns of the output of its fused layer, or any other unit's output."""
    if unit.share is None:
        return output
    piece = unit.layer.pieces[0]
    width = piece.layout.shape_for(piece.model_shape)[0]
    return activations.columns(output, width, rows_of(piece, heads).view(np.arange(width)).ravel())


def _missing_layer(units: Sequence[Unit], chosen: Collection[Unit]) -> str:
    for layer in (unit.layer for unit in units if unit.layer.kind and unit not in chosen):
        shape = layer.pieces[0].shape
        return f"the file has no {layer.kind} layer of the shape {shape} left for it"
    return ""
