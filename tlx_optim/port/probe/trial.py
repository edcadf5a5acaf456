"""One forward pass, in which each layer gets its weights as it is called, and is then checked."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.layers.layout import swap_inputs
from tlx_optim.port import settings
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import entries_of
from tlx_optim.port.matches import Match, Sides
from tlx_optim.port.pieces import layers_of, pieces_of
from tlx_optim.port.probe import activations
from tlx_optim.port.probe.activations import Gap, Tolerance
from tlx_optim.port.probe.candidates import Candidate, Candidates, Chooser, Evidence
from tlx_optim.port.probe.comparison import OUTPUT, LayerCheck
from tlx_optim.port.probe.recording import Arrays, Probe
from tlx_optim.port.probe.units import PinnedLayers, Unit, units_of

#: Inputs count as the same up to so many times the tolerance. After a mistake they differ by more,
#: but past _MOST_DRIFT those of different layers could no longer be told apart.
_SLACK, _MOST_DRIFT = 10, 0.05


class SearchSetup:
    """What all the passes of one search share, and the model in which they try a file's tensors."""

    def __init__(
        self,
        sides: Sides,
        names: Mapping[str, str],
        file: WeightFile,
        probe: Probe,
        tolerance: float | None,
        backup: IO[bytes],
    ) -> None:
        """`backup` is a temporary file, in which the model's own values wait."""
        self.sides, self.file, self.probe, self._backup = sides, file, probe, backup
        contents, saved, wanted = probe.contents, sides.saved.entries, sides.wanted.entries
        declared = {entry.name for entry in wanted if entry.declared}
        layers = layers_of(pieces_of(saved)), layers_of(pieces_of(wanted, declared))
        self.pins = PinnedLayers(*layers, names)
        self.in_file, self.in_model = units_of(*self.pins.sides, self.pins.layers)
        self.candidates = Candidates(file, self.in_file, self.pins, sides)
        #: The model's units, by their owner.
        self.units: dict[str, list[Unit]] = {}
        for unit in self.in_model:
            self.units.setdefault(unit.layer.owner, []).append(unit)
        kept = {entry.name for entry in wanted}
        #: The owners that keep some weight of their own, by `skip=`.
        self.skipped = {x.owner_name for x in contents.entries if not (x.name in kept or x.buffer)}
        self.tolerance = activations.default_tolerance([*saved, *wanted])
        if tolerance is not None:
            self.tolerance = Tolerance(tolerance, tolerance)
        self._written: dict[str, object] = {}
        self._offsets = {}
        # Every tensor is kept, since a forward pass may change even a weight.
        for entry in contents.entries:
            self._offsets[entry.name] = backup.tell()
            np.save(backup, contents.read(entry))

    def write(self, matches: Sequence[Match], perturbed: bool = False) -> None:
        """Gives the model the tensors of `matches`, or wrong values if `perturbed` is set."""
        for entry in entries_of(matches, self.sides):
            target = entry.target
            pairs = [(x.saved.name, x.wanted.name, x.axes, x.outer) for x in entry.matches]
            # A weight stays as it was written, but each pass puts the buffers back.
            if self._written.get(target.name) == (pairs, perturbed) and not target.buffer:
                continue
            entry.check(self.file)
            if any(match.saved.left_out for match in entry.matches):
                self.put_back(target)
            own = self.probe.contents.read
            value = entry.value(self.file.tensor, own) if entry.step else own(target)
            if perturbed and value.dtype.kind == "f":
                value = 0.1 - 0.5 * value  # No norm hides a shift, a scale and a sign together.
            self.probe.contents.write(target, value)
            self._written[target.name] = pairs, perturbed

    def put_back(self, entry: Entry) -> None:
        self._backup.seek(self._offsets[entry.name])
        own = np.load(self._backup)
        if own.tobytes() != self.probe.contents.read(entry).tobytes():
            self.probe.contents.write(entry, own)


class _PassEnded(BaseException):
    """Ends a pass early, past the `except Exception` of a framework or a model."""


class Trial:
    """Runs one pass, and keeps what it showed. Each unit tries its `preferred` candidate first.

    The `idle` owners are not expected to be called, so they get their weights beforehand.
    A `perturbed` layer gets wrong weights, to show whether anything after it depends on them.
    """

    def __init__(
        self,
        setup: SearchSetup,
        preferred: Mapping[Unit, Candidate],
        idle: Iterable[str],
        *,
        to_the_end: bool = False,
        perturbed: Unit | None = None,
    ) -> None:
        self._setup, self._chooser = setup, Chooser(setup.candidates, preferred)
        self._to_the_end, self._perturbed = to_the_end, perturbed
        self._drift, self._is_past_a_skip = 0.0, False
        self.choices = self._chooser.choices
        self.called: set[str] = set()
        self.rows: list[LayerCheck] = []
        #: The checks passed before the first that failed, and the mean error of that one.
        self.progress, self.error = 0, math.inf
        self.agrees = True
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

    @property
    def options(self) -> dict[Unit, Candidate]:
        return {unit: choice.option for unit, choice in self.choices.items()}

    @property
    def _limit(self) -> float:
        return self._setup.tolerance.after(self._drift)

    def _before(self, owner: str, inputs: Arrays) -> None:
        self.called.add(owner)
        self._fill(owner, inputs)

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
        self._setup.write(matches, perturbed=self._perturbed in units)

    def _after(self, owner: str, outputs: Arrays) -> None:
        self._is_past_a_skip |= owner in self._setup.skipped
        units = self._setup.units.get(owner)
        if not units or self._perturbed in units:
            return
        choices = [self.choices[unit] for unit in units if unit in self.choices]
        gaps = filter(None, (self._output_gap(unit, outputs) for unit in units))
        worst = max(gaps, key=lambda gap: (gap.is_conclusive, gap.largest), default=None)
        if self.unchecked.intersection(units):
            worst = None
        fault = _missing_layer(units, self.choices)
        if fault:
            worst = Gap(math.inf, math.inf)
        inputs = [choice.input_gap for choice in choices if choice.input_gap is not None]
        row = LayerCheck(
            layer=owner_title(units[0].layer.pieces[0]),
            saved=tuple(
                dict.fromkeys(owner_title(x.option.saved.layer.pieces[0]) for x in choices)
            ),
            kind=units[0].layer.kind,
            input_error=max(inputs, default=None),
            error=worst.largest if worst else None,
            limit=self._limit,
            is_conclusive=bool(worst and worst.is_conclusive),
            settings=settings.differences(x for choice in choices for x in choice.matches),
            fault=fault,
        )
        self._check(row, worst)

    def _output_gap(self, unit: Unit, outputs: Arrays) -> Gap | None:
        choice = self.choices.get(unit)
        if not (unit.has_output and outputs and choice):
            return None
        expected = self._setup.candidates.output_of(choice.option.saved)
        if expected is None:
            return None
        outer = next((match.outer for match in choice.matches if match.outer), None)
        if outer and unit.layer.kind != "dense":
            expected = swap_inputs(expected, outer)
        found = outputs[0][..., unit.columns] if unit.columns else outputs[0]
        gap = activations.gap(expected, found, self._limit)
        is_known = unit.layer.kind and choice.option.saved.layer.kind
        return gap if is_known else gap._replace(is_conclusive=False)

    def _check_result(self, result: Arrays) -> None:
        expected, limit, fault = self._setup.candidates.result, self._limit, ""
        gaps = [activations.gap(a, b, limit) for a, b in zip(expected, result)]
        if len(expected) != len(result) or not all(gap.is_conclusive for gap in gaps):
            shapes = ([x.shape for x in side] for side in (expected, result))
            fault = "the probe's result has the shapes {} in the file and {} here".format(*shapes)
            gaps = [Gap(math.inf, math.inf)]
        self.has_checked_the_result = True
        self.is_result_transposed = any(gap.is_transposed for gap in gaps)
        worst = Gap(max(gap.largest for gap in gaps), sum(gap.mean for gap in gaps))
        self._check(
            LayerCheck(OUTPUT, (OUTPUT,), None, None, worst.largest, limit, True, (), fault), worst
        )

    def _check(self, row: LayerCheck, gap: Gap | None) -> None:
        self.rows.append(row)
        if gap and gap.is_conclusive:
            self._drift = max(self._drift, min(gap.largest, _MOST_DRIFT))
        if gap and gap.is_conclusive and row.differs:
            if self.agrees:
                self.agrees, self.error = False, gap.mean
            if not self._to_the_end:
                raise _PassEnded
        self.progress += self.agrees


def owner_title(entry: Entry) -> str:
    """Returns the name of a tensor's owner, or its class if that is the model itself."""
    return entry.labelled(entry.owner_name) or entry.layer_type


def _missing_layer(units: Sequence[Unit], chosen: Collection[Unit]) -> str:
    for layer in (unit.layer for unit in units if unit.layer.kind and unit not in chosen):
        shape = layer.pieces[0].shape
        return f"the file has no {layer.kind} layer of the shape {shape} left for it"
    return ""
