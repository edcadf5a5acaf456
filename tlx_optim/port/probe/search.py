"""Matches layers by what they compute: passes are tried, best first, until one agrees throughout.

A layer's input settles most matches. Where several recorded layers had the same one, as a query, a
key and a value do, a wrong guess shows only further on. Then two of them change places.
"""

import heapq
import itertools
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tlx_optim.checkpoint.metadata import gradient_key
from tlx_optim.common.signals import interruptibly, uninterrupted
from tlx_optim.common.text import listed
from tlx_optim.port import feature_maps, frozen, risks, settings
from tlx_optim.port.allow import Risk
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import Matching
from tlx_optim.port.matches import Match, Sides
from tlx_optim.port.probe.candidates import Candidate, is_named
from tlx_optim.port.probe.comparison import Comparison
from tlx_optim.port.probe.recording import Probe
from tlx_optim.port.probe.trial import SearchSetup, Trial, owner_title
from tlx_optim.port.probe.units import Unit

#: A search gives up after FIXED_PASSES + PASSES_PER_LAYER * layers.
FIXED_PASSES, PASSES_PER_LAYER = 100, 10
#: How many rivals are swapped in to test a match. Each should make the models differ.
_COUNTER_TESTS = 3
_QUIET_SECONDS = 5.0
#: A gradient this far below the largest may be only rounding, as that of a key's bias is.
_NEGLIGIBLE = 1e-3

#: The candidate that each unit of the model is to try.
Picks = Mapping[Unit, Candidate]


def match_by_probe(
    sides: Sides, names: Mapping[str, str], file: WeightFile, probe: Probe, tolerance: float | None
) -> Matching:
    """Returns the mapping that agrees best, with its comparison. The model ends as it began."""
    # A signal may end the search, but must wait while the model's own weights are put back.
    with uninterrupted(), tempfile.TemporaryFile(buffering=0) as backup:
        setup = SearchSetup(sides, names, file, probe, tolerance, backup)
        try:
            return interruptibly(_find, setup)
        finally:
            for entry in probe.contents.entries:
                setup.put_back(entry)


def _find(setup: SearchSetup) -> Matching:
    search = Search(setup)
    trial = search.best()
    unconfirmed = set(search.unconfirmed(trial) if trial.agrees else ())
    trial = search.run(trial.options, to_the_end=True)
    matches, gradients = _matches(setup, trial, unconfirmed), []
    saved, wanted = (
        [piece for unit in side for piece in unit.layer.pieces]
        for side in (setup.in_file, setup.in_model)
    )
    mapping = Matching.of(matches, saved, wanted, setup.sides)
    _add_risks(mapping, setup, trial, unconfirmed)
    if setup.candidates.has_gradients and trial.agrees and trial.has_checked_the_result:
        setup.write(matches)
        gradients = _gradient_errors(setup.probe.gradients(), mapping, setup.file, trial)
    # A layer that has not got its weights explains any difference, so that is said first.
    other_bases = () if trial.agrees else frozen.risks(setup.probe.contents, mapping)
    causes, notes = [f"{x}. {x.remedy}" for x in other_bases], list(search.notes(trial))
    if leftovers := mapping.leftovers(is_probed=True):
        is_cause = any(not piece.buffer for piece in mapping.unfilled)
        (causes if is_cause else notes).append(leftovers)
    mapping.comparison = Comparison(trial.rows, gradients, causes, notes)
    return mapping


class Search:
    """Runs the passes, and counts them."""

    def __init__(self, setup: SearchSetup) -> None:
        self._setup = setup
        self._layers = sum(map(len, setup.units.values()))
        self._idle = list(setup.units)
        self.passes = 0
        self.gave_up = False
        self._last_printed = time.monotonic()

    def best(self) -> Trial:
        """Returns a pass that agrees, or else the first of those that got furthest."""
        # First every layer gets some weights, as a model may use them before it calls that layer.
        called = self.run({}, to_the_end=True).called
        self._idle = [owner for owner in self._idle if owner not in called]
        best = trial = self.run({})
        # The swaps to try: those of the latest choices first, from the passes with least error.
        queue: list[tuple[int, float, int, Trial, Unit, Candidate]] = []
        seen: set[frozenset[tuple[Unit, Candidate]]] = set()
        tickets = itertools.count()
        while not trial.agrees:
            seen.add(frozenset(trial.options.items()))
            if trial.progress > best.progress:
                best, queue = trial, []
            if trial.progress == best.progress:
                for unit, choice in reversed(trial.choices.items()):
                    for other in choice.others:
                        rank = -choice.since, trial.error, next(tickets)
                        heapq.heappush(queue, (*rank, trial, unit, other))
            swaps = (_swapped(*heapq.heappop(queue)[-3:]) for _ in range(len(queue)))
            options = next((x for x in swaps if frozenset(x.items()) not in seen), None)
            self.gave_up = self.passes >= FIXED_PASSES + PASSES_PER_LAYER * self._layers
            if options is None or self.gave_up:
                return best
            seen.add(frozenset(options.items()))
            trial = self.run(options)
        return trial

    def unconfirmed(self, trial: Trial) -> Iterator[Unit]:
        """Yields each unit whose match no name supports, and that the result does not confirm."""
        holders = {choice.option.saved: unit for unit, choice in trial.choices.items()}
        last_units = list(trial.choices)[-_COUNTER_TESTS:] if trial.has_checked_the_result else []
        for unit, choice in trial.choices.items():
            if self._setup.candidates.is_its_own(choice.option, unit):
                continue
            others = choice.others
            may_be_unused = unit in last_units or not (choice.is_called and unit.layer.kind)
            if unit.layer in self._setup.pins.layers or is_named(choice.option.saved, unit):
                others = [x for x in others if x.saved is choice.option.saved]
            elif unit in trial.unchecked or (
                (may_be_unused or len(others) > _COUNTER_TESTS)
                and self.run(trial.options, perturbed=unit).agrees
            ):
                yield unit
                continue
            for other in others[:_COUNTER_TESTS]:
                swapped = self.run(_swapped(trial, unit, other))
                is_another = swapped.options != trial.options
                if swapped.agrees and is_another and swapped.choices.keys() == trial.choices.keys():
                    yield from {unit, holders.get(other.saved, unit)}

    def notes(self, trial: Trial) -> Iterator[str]:
        """Yields what limits the last pass, `trial`, as a proof."""
        if not trial.has_checked_the_result:
            count = len({unit.layer.owner for unit in trial.unchecked})
            layers = f"{count} of the layers and " if count else ""
            yield f"after a skipped layer, {layers}the result went unchecked"
        if self.gave_up and not trial.agrees:
            yield (
                f"the search gave up after {self.passes} passes: if many layers of one shape read "
                "the same input, pair some of them with names="
            )

    def run(self, options: Picks, to_the_end: bool = False, perturbed: Unit | None = None) -> Trial:
        self.passes += 1
        trial = Trial(self._setup, options, self._idle, to_the_end=to_the_end, perturbed=perturbed)
        if time.monotonic() - self._last_printed > _QUIET_SECONDS:
            self._last_printed = time.monotonic()
            reached = f"{len(trial.choices)} of {self._layers} layers"
            print(f"tlx_optim: matching, pass {self.passes} reached {reached}", file=sys.stderr)
        return trial


def _swapped(trial: Trial, unit: Unit, option: Candidate) -> Picks:
    """Returns the trial's choices with `option` for `unit`. Its last holder gets that of `unit`."""
    old = Candidate(trial.choices[unit].option.saved)
    swapped = {x: old if each.saved is option.saved else each for x, each in trial.options.items()}
    return swapped | {unit: option}


def _matches(setup: SearchSetup, trial: Trial, unconfirmed: Collection[Unit]) -> list[Match]:
    """Returns the trial's matches, in the order of the model's tensors."""
    matches = []
    for unit, choice in trial.choices.items():
        if unit.layer in setup.pins.layers:
            by = "names="
        elif is_named(choice.option.saved, unit):
            by = "name"
        else:
            by = "order" if unit in unconfirmed else "probe"
        matches += [replace(match, by=by) for match in choice.matches]
    place = {entry.name: index for index, entry in enumerate(setup.sides.wanted.entries)}
    return sorted(matches, key=lambda match: place[match.wanted.entry.name])


def _add_risks(
    mapping: Matching, setup: SearchSetup, trial: Trial, unconfirmed: Collection[Unit]
) -> None:
    """Judges what the probe has not checked as if there were none. A constant batch checks none."""
    matches, sides, is_blind = mapping.matches, setup.sides, setup.candidates.is_batch_constant
    unchecked = {x.name for unit in trial.unchecked for x in unit.layer.pieces}
    unproven = [x for x in matches if is_blind or x.wanted.name in unchecked]
    differences = [x for x in settings.differences(matches) if x.is_beyond_a_probe or unproven]
    mapping.risks, mapping.notes = settings.judge(differences, sides.saved)
    pairs = [
        f"{choice.option.saved.layer.title} -> {unit.layer.title}"
        for unit, choice in trial.choices.items()
        if unit in unconfirmed
    ]
    if pairs:
        finding = (
            f"the probe cannot confirm {listed(pairs)}: its result does not depend on these "
            "layers, or is the same with them swapped or transposed"
        )
        remedy = (
            "Give it a batch and a result that tell them apart, or confirm the pairs with names= "
            "and layouts="
        )
        mapping.risks.append(Risk("order", finding, remedy))
    if trial.is_result_transposed:
        finding = "the probe's result agrees only with two of its axes, of equal size, swapped"
        remedy = "Have both probes return it with the same order of axes"
        mapping.risks.append(Risk("layout", finding, remedy))
    if unproven:
        mapping.risks += [*risks.unknown_layers(unproven, sides), *feature_maps.risks(matches)]
    if trial.unchecked:
        layers = [unit.layer.title for unit in trial.choices if unit in trial.unchecked]
        mapping.notes.append(
            f"the probe could not check {listed(layers)}, which differ in their input or their "
            "weights after a skipped layer"
        )


def _gradient_errors(
    found: Mapping[str, np.ndarray], mapping: Matching, file: WeightFile, trial: Trial
) -> list[tuple[str, float]]:
    """Returns each gradient's layer, in the order of calls, and its error relative to its norm."""
    norms = []
    for entry in mapping.entries:
        is_recorded = all(gradient_key(x.saved.entry.name) in file.arrays for x in entry.matches)
        if is_recorded and entry.target.name in found:
            expected = entry.state(lambda saved: file.array(gradient_key(saved.name)))
            error = np.linalg.norm(found[entry.target.name] - expected)
            norms.append((owner_title(entry.target), float(error), float(np.linalg.norm(expected))))
    floor = _NEGLIGIBLE * max((norm for *_, norm in norms), default=0) + 1e-300
    place = {row.layer: index for index, row in enumerate(trial.rows)}
    norms.sort(key=lambda item: place.get(item[0], -1))
    return [(layer, error / max(norm, floor)) for layer, error, norm in norms]
