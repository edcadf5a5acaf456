"""The two uses of a search: to match a file with a model, and to check a model's own weights."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.metadata import gradient_key
from tlx_optim.common.signals import interruptibly
from tlx_optim.common.text import listed
from tlx_optim.port import feature_maps, folds, frozen, risks, settings
from tlx_optim.port.allow import Risk
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import MappingEntry, Matching
from tlx_optim.port.matches import Match, Sides
from tlx_optim.port.members import StackMember, real_tensor
from tlx_optim.port.probe import activations
from tlx_optim.port.probe.comparison import Comparison, LayerCheck
from tlx_optim.port.probe.confirmation import Confirmation
from tlx_optim.port.probe.recording import Probe
from tlx_optim.port.probe.search import Search, searching
from tlx_optim.port.probe.trial import SearchSetup, Trial, owner_title
from tlx_optim.port.probe.units import Unit, is_weight_or_bias
from tlx_optim.port.probe.weights import on_trial

#: A gradient this far below the largest may be only rounding, as that of a key's bias is.
_NEGLIGIBLE = 1e-3
#: The most that a constant in half precision, such as RoPE's frequencies, can account for.
_OF_HALF_CONSTANTS = 5e-2


class _Proof(NamedTuple):
    """The last pass of a search, and the units that it leaves in doubt."""

    trial: Trial
    unconfirmed: Collection[Unit]
    unreached: Collection[Unit]
    #: The weights and biases that the model's layers do not use.
    ignored: Sequence[Match] = ()


def match_by_probe(
    sides: Sides, names: Mapping[str, str], file: WeightFile, probe: Probe, tolerance: float | None
) -> Matching:
    """Returns the matching that agrees best, with its comparison. The model ends as it began."""
    with on_trial(probe, file, sides) as weights:

        def find() -> Matching:
            with searching(weights, names, tolerance) as search:
                return _matching(search, _proof(search), probe)

        return interruptibly(find)


def check_own_weights(
    sides: Sides, names: Mapping[str, str], file: WeightFile, probe: Probe, tolerance: float | None
) -> Comparison:
    """Returns how far the model agrees with the file's record, with the weights that it has.

    The search comes first all the same. It tells which weights each layer should have, if the
    file's fit the model at all.
    """
    with on_trial(probe, file, sides) as weights:

        def check() -> Comparison:
            with searching(weights, names, tolerance) as search:
                return _with_own_weights(search, _proof(search), probe)

        return interruptibly(check)


def _proof(search: Search) -> _Proof:
    unconfirmed, unreached, ignored = set[Unit](), set[Unit](), []
    if search.best.agrees:
        confirmation = Confirmation(search, search.best)
        search.setup.strict = confirmation.unjustified_boundaries()
        unconfirmed, unreached = confirmation.of_matches()
        for units, match in confirmation.ignored_tensors():
            unreached.update(units)
            ignored += [match] if is_weight_or_bias(match.saved) else []
    return _Proof(search.run(search.best.options, to_the_end=True), unconfirmed, unreached, ignored)


def _matching_of(setup: SearchSetup, proof: _Proof) -> Matching:
    saved, wanted = (
        [piece for unit in side for piece in unit.layer.pieces]
        for side in (setup.in_file, setup.in_model)
    )
    return Matching.of(_matches(setup, proof), saved, wanted, setup.sides)


def _matching(search: Search, proof: _Proof, as_stored: Probe) -> Matching:
    setup, trial = search.setup, proof.trial
    matching = _matching_of(setup, proof)
    _add_risks(matching, setup, proof)
    # A layer that has not got its weights explains any difference, so that is said first.
    other_bases = () if trial.agrees else frozen.risks(setup.probe.contents, matching)
    causes, notes = [f"{x}. {x.remedy}" for x in other_bases], list[str]()
    if leftovers := matching.leftovers(is_probed=True):
        is_cause = any(not piece.buffer for piece in matching.unfilled)
        (causes if is_cause else notes).append(leftovers)
    gradients = _gradient_errors(setup, matching, trial)
    notes = [*_notes(search, proof, as_stored), *notes]
    matching.comparison = Comparison(trial.rows, gradients, causes, notes, _unproven(proof))
    return matching


def _with_own_weights(search: Search, proof: _Proof, as_stored: Probe) -> Comparison:
    setup, weights, faults = search.setup, search.setup.weights, {}
    wrong, undecided = set[Unit](), set[Unit]()
    for unit, choice in proof.trial.choices.items() if proof.trial.agrees else ():
        for entry, held, expected in weights.differing(choice.matches):
            faults[unit] = _wrong_weights(held, expected, choice.matches)
            if unit not in proof.unreached and _has_equivalents(entry):
                undecided.add(unit)
            else:
                wrong.add(unit)
    weights.put_back()
    weights.keeps_own, setup.strict = True, set()
    trial = search.run(proof.trial.options, to_the_end=True)
    unreached = proof.unreached
    if trial.agrees:
        confirmation = Confirmation(search, trial)
        setup.strict = confirmation.unjustified_boundaries()
        unreached = unreached if proof.trial.agrees else confirmation.of_matches()[1]
        trial = search.run(trial.options, to_the_end=True)
    rows = _with_faults(trial, faults, wrong, setup)
    # A weight that no output shows has been compared with the file's.
    own = _Proof(trial, (), undecided if proof.trial.agrees else unreached, proof.ignored)
    matching = _matching_of(setup, own)
    found = [x for x in settings.differences(matching.matches) if x.is_beyond_a_probe]
    of_settings, notes = settings.judge(found, setup.sides.saved)
    of_the_pass = _risks_of_the_pass(setup, own, matching.matches)
    others = [*of_settings, *of_the_pass, *notes, matching.leftovers(is_probed=True)]
    notes = [*_notes(search, own, as_stored), *map(str, filter(None, others))]
    unfilled = (x for x in setup.in_model if x not in trial.choices)
    unproven = _unproven(own) + [x.layer.title for x in unfilled if not x.layer.pieces[0].buffer]
    return Comparison(rows, _gradient_errors(setup, matching, trial), (), notes, unproven)


def _has_equivalents(entry: MappingEntry) -> bool:
    """Returns whether other values may do as well: a key's bias, or the factors of a fold."""
    is_bias = entry.target.kind and all(x.wanted.role.endswith("bias") for x in entry.matches)
    return bool(is_bias or (entry.step and folds.within(entry.step)))


def _wrong_weights(own: np.ndarray, expected: np.ndarray, matches: Sequence[Match]) -> str:
    """Says how a unit's weights differ from those that the file gives it."""
    relation = activations.relation(expected, own, activations.DEFAULT_TOLERANCE.least)
    shift = np.unique(np.round(own - expected, 2))
    if len(shift) == 1 and shift[0]:
        relation = f"is off by {shift[0]:g} everywhere"
    names = listed([match.saved.name for match in matches], 2)
    return f"it does not have the weights that {names} would give it" + f": one {relation}" * bool(
        relation
    )


def _with_faults(
    trial: Trial, faults: Mapping[Unit, str], wrong: Collection[Unit], setup: SearchSetup
) -> list[LayerCheck]:
    """Names wrong weights in the rows: where the models differ, or no output shows them."""
    rows = list(trial.rows)
    for place in trial.suspects:
        seen = next((faults[unit] for unit in trial.units_at(place) if unit in faults), None)
        rows[place] = rows[place]._replace(cause=seen, seen="") if seen else rows[place]
    order = {x: setup.candidates.place[choice.option.saved] for x, choice in trial.choices.items()}
    shown = {unit for place in trial.suspects for unit in trial.units_at(place)}
    hidden = [unit for unit in wrong if unit in order and unit not in shown]
    if hidden:
        unit = min(hidden, key=order.__getitem__)
        later = (
            x for x in range(len(rows)) if any(order[y] >= order[unit] for y in trial.units_at(x))
        )
        place = next(later, len(rows) - trial.has_checked_the_result)
        saved = (trial.choices[unit].option.saved.layer.title,)
        rows.insert(
            place,
            LayerCheck(unit.layer.title, saved, 0.0, math.inf, 0, fault=faults[unit], is_new=False),
        )
    return rows


def _matches(setup: SearchSetup, proof: _Proof) -> list[Match]:
    """Returns the last pass's matches, in the order of the model's tensors."""
    matches = []
    for unit, choice in proof.trial.choices.items():
        if unit.layer in setup.pins.layers:
            by = "names="
        elif choice.goes_by_name(unit):
            by = "name"
        elif unit in proof.unconfirmed:
            by = "order"
        else:
            by = "siblings" if unit in proof.unreached else "probe"
        matches += [replace(match, by=by) for match in choice.matches]
    place = {entry.name: index for index, entry in enumerate(setup.sides.wanted.entries)}
    return sorted(matches, key=lambda match: place[real_tensor(match.wanted.entry).name])


def _unproven(proof: _Proof) -> list[str]:
    units = (unit for unit in proof.trial.choices if unit in proof.unreached)
    return list(dict.fromkeys(unit.layer.title for unit in units))


def _notes(search: Search, proof: _Proof, as_stored: Probe) -> Iterator[str]:
    trial = proof.trial
    yield from search.notes(trial)
    boundaries = [row.title for row in trial.rows if row.is_boundary]
    if trial.agrees and boundaries:
        yield (
            f"the outputs of {listed(boundaries, 3)} differ, but all that follows agrees, so the "
            "two models only end these layers at different steps"
        )
    unreached = _unproven(proof._replace(unreached=set(proof.unreached) - trial.unchecked))
    if trial.agrees and unreached:
        yield (
            f"the weights of {listed(unreached, 3)} are not proven one by one: the probe did not "
            "reach them, or cannot see which it reached"
        )
    constants = [
        *search.setup.record.described.half_constants,
        *as_stored.contents.half_constants(),
    ]
    if (
        constants
        and trial.suspects
        and (trial.rows[trial.suspects[-1]].error or 0) < _OF_HALF_CONSTANTS
    ):
        yield (
            f"the buffers {listed(constants, 3)} are in half precision, which may be enough for an "
            "error of this size: build the model in its dtype, in place of casting it"
        )


def _add_risks(matching: Matching, setup: SearchSetup, proof: _Proof) -> None:
    """Judges what the probe has not checked as if there were none. A constant batch checks none."""
    matches, sides, trial = matching.matches, setup.sides, proof.trial
    unchecked = {x.name for unit in trial.unchecked for x in unit.layer.pieces}
    unproven = [x for x in matches if setup.record.is_batch_constant or x.wanted.name in unchecked]
    differences = [x for x in settings.differences(matches) if x.is_beyond_a_probe or unproven]
    matching.risks, matching.notes = settings.judge(differences, sides.saved)
    pairs = [
        f"{choice.option.saved.layer.title} -> {unit.layer.title}"
        for unit, choice in trial.choices.items()
        if unit in proof.unconfirmed
    ]
    if pairs:
        finding = (
            f"the probe cannot confirm {listed(pairs)}: its result does not depend on these "
            "layers, or is the same with them swapped or transposed"
        )
        remedy = (
            "If the saved model is fresh, give it random weights. Or use a batch and a result that "
            "tell them apart, or confirm the pairs with names= and layouts="
        )
        matching.risks.append(Risk("order", finding, remedy))
    matching.risks += _risks_of_the_pass(setup, proof, matches)
    if unproven:
        matching.risks += [*risks.unknown_layers(unproven, sides), *feature_maps.risks(matches)]
    if _copied(matching):
        matching.notes.append(
            f"the model has separate copies of the tied {listed(_copied(matching))}. The outputs "
            "carry over, but training will differ"
        )
    if trial.unchecked:
        layers = [unit.layer.title for unit in trial.choices if unit in trial.unchecked]
        matching.notes.append(
            f"the probe could not check {listed(layers)}, which differ in their input or their "
            "weights after a skipped layer"
        )


def _risks_of_the_pass(
    setup: SearchSetup, proof: _Proof, matches: Sequence[Match]
) -> Iterator[Risk]:
    if setup.record.has_small_weights:
        finding = (
            "the file's weights are so small, as a fresh tiny model's often are, that a wrong "
            "activation or RoPE base would hardly show"
        )
        remedy = "Save it with larger random ones, in transformers with initializer_range=0.2"
        yield Risk("small_weights", finding, remedy)
    for match in matches:
        if match.first_row == 0 and len(match.saved.shape) == 2:
            lengths = sorted(piece.shape[0] for piece in (match.saved, match.wanted))
            yield from risks.of_cut_rows(lengths[0], lengths[1], match.wanted.name)
    if proof.trial.is_result_transposed:
        finding = "the probe's result agrees only with two of its axes, of equal size, swapped"
        yield Risk("layout", finding, "Have both probes return it with the same order of axes")
    if proof.ignored:
        finding = (
            f"the model's layers do not use {listed([x.wanted.name for x in proof.ignored])}. They "
            "agree only because the file's values are still all 0 or all 1"
        )
        yield Risk("unused", finding, "Use them in those layers' calls")


def _copied(matching: Matching) -> list[str]:
    """Returns the file's tied weights that the model holds more than once."""
    entries = (match.saved.entry for match in matching.matches)
    return list({x.whole.name: 0 for x in entries if isinstance(x, StackMember) and x.is_a_copy})


def _gradient_errors(
    setup: SearchSetup, matching: Matching, trial: Trial
) -> list[tuple[str, float]]:
    """Returns each gradient's layer, in the order of calls, and its error relative to its norm.

    The model must still have the weights of `trial`.
    """
    file = setup.weights.file
    if not (setup.record.described.gradients and trial.agrees and trial.has_checked_the_result):
        return []
    # The pass has put the model's own buffers back, such as a batch norm's statistics.
    setup.weights.write([x for y in trial.choices.values() for x in y.matches if x.wanted.buffer])
    found, norms = setup.probe.gradients(), []
    tied = _copied(matching)  # Its gradient is the sum of those of its copies.
    for entry in matching.entries:
        sources = [real_tensor(match.saved.entry).name for match in entry.matches]
        is_recorded = all(gradient_key(x) in file.arrays and x not in tied for x in sources)
        is_folded = any(len(x.terms) > 1 and x.summed is None for x in entry.matches)
        if entry.step and is_recorded and not is_folded and entry.target.name in found:
            expected = entry.state(lambda saved: file.array(gradient_key(saved.name)))
            error = np.linalg.norm(found[entry.target.name] - expected)
            norms.append((owner_title(entry.target), float(error), float(np.linalg.norm(expected))))
    floor = _NEGLIGIBLE * max((norm for *_, norm in norms), default=0) + 1e-300
    place = {row.layer: index for index, row in enumerate(trial.rows)}
    norms.sort(key=lambda item: place.get(item[0], -1))
    return [(layer, error / max(norm, floor)) for layer, error, norm in norms]
