"""Pairing a file's tensors with a model's by a probe. The model ends as it began."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.file import Source
from tlx_optim.common.signals import interruptibly, uninterrupted
from tlx_optim.common.text import listed
from tlx_optim.port import doubts, feature_maps, frozen, settings
from tlx_optim.port.activations import Tolerance, default_tolerance
from tlx_optim.port.allow import Doubt
from tlx_optim.port.candidates import Candidates, is_named
from tlx_optim.port.comparison import Comparison
from tlx_optim.port.gradients import gradient_errors
from tlx_optim.port.matches import Match, unmatched
from tlx_optim.port.pairing import Entries, Pairing, rules_of
from tlx_optim.port.pieces import layers_of, pieces_of
from tlx_optim.port.pins import Pins
from tlx_optim.port.probe import Probe, has_constant_batch
from tlx_optim.port.scratch import Scratch, scratch
from tlx_optim.port.search import Search
from tlx_optim.port.sites import Site, by_owner, sites_of
from tlx_optim.port.transfer import Transfer, transfers
from tlx_optim.port.trial import Bench, Trial

_Found = tuple[Search, Trial, set[Site], list[Match], list[Transfer], list[tuple[str, float]]]


def by_probe(
    file: Source,
    contents: Contents,
    saved: Entries,
    wanted: Entries,
    names: Mapping[str, str],
    probe: Probe,
    tolerance: float | None,
) -> Pairing:
    if (record := file.metadata.probe) is None:
        raise ValueError(
            "it holds no record of a probe. Load it into the model that it is from, and save that "
            "with tlx_optim.save(..., probe=)"
        )
    rules = rules_of(file.metadata, contents.container, contents.framework)
    pins = Pins(
        layers_of(pieces_of(saved)), layers_of(pieces_of(wanted, cut_declared=False)), names
    )
    sides = sites_of(*pins.sides, pins.layers)
    candidates = Candidates(file, record, sides[0], pins, rules)
    kept = {entry.name for entry in wanted}
    skipped = {x.owner_name for x in contents.entries if x.name not in kept and not x.buffer}
    result = list(map(candidates.activation, record.result))
    limits = Tolerance(tolerance, tolerance) if tolerance else default_tolerance([*saved, *wanted])

    def search_in(model: Scratch) -> _Found:
        search = Search(
            Bench(probe, model, candidates, by_owner(sides[1]), skipped, result, limits)
        )
        trial = search.best()
        unconfirmed = set(search.unconfirmed(trial, pins.layers) if trial.agrees else ())
        trial = search.run(trial.options, to_the_end=True)
        matches = _matches(trial, pins, unconfirmed, [entry.name for entry in wanted])
        moves, gradients = transfers(file, contents, matches, rules), []
        if record.gradients and trial.agrees and trial.has_checked_the_result:
            model.write(matches)
            order = [row.layer for row in trial.rows]
            gradients = gradient_errors(set(record.gradients), probe.gradients(), moves, order)
        return search, trial, unconfirmed, matches, moves, gradients

    # A signal may end the search, but must wait while the model's own weights are put back.
    with uninterrupted(), scratch(file, contents, rules) as model:
        search, trial, unconfirmed, matches, moves, gradients = interruptibly(search_in, model)

    ours, theirs = ([x for site in side for x in site.layer.pieces] for side in sides)
    pairing = Pairing(matches, moves, *unmatched(ours, theirs, matches), is_probed=True)
    # What the probe has not checked is judged as it would be without one.
    is_blind = has_constant_batch(record.calls, saved, candidates.activation)
    unchecked = {x.name for site in trial.unchecked for x in site.layer.pieces}
    unproven = [x for x in matches if is_blind or x.wanted.name in unchecked]
    beyond = [x for x in settings.differences(matches) if x.is_beyond_a_probe or unproven]
    pairing.doubts, pairing.notes = doubts.of_settings(beyond, file.metadata)
    pairing.doubts += _doubts(trial, unconfirmed)
    if unproven:
        pairing.doubts += doubts.unknown_layers(unproven, rules, file.metadata)
        pairing.doubts += feature_maps.doubts(matches)
    if trial.unchecked:
        layers = [site.layer.title for site in trial.choices if site in trial.unchecked]
        pairing.notes.append(
            f"the probe could not check {listed(layers)}, which differ in their input or their "
            "weights after a skipped layer"
        )
    # A layer that has not got its weights explains any difference, so that is said first.
    causes = [] if trial.agrees else [f"{x}. {x.remedy}" for x in frozen.doubts(contents, moves)]
    notes = list(_notes(search, trial))
    if leftovers := pairing.leftovers():
        is_cause = any(not piece.buffer for piece in pairing.unfilled)
        (causes if is_cause else notes).append(leftovers)
    pairing.comparison = Comparison(trial.rows, gradients, causes, notes)
    return pairing


def _matches(
    trial: Trial, pins: Pins, unconfirmed: Collection[Site], order: Sequence[str]
) -> list[Match]:
    matches = []
    for site, choice in trial.choices.items():
        if site.layer in pins.layers:
            by = "names="
        elif is_named(choice.option.saved, site):
            by = "name"
        else:
            by = "order" if site in unconfirmed else "probe"
        matches += [replace(match, by=by) for match in choice.matches]
    place = {name: index for index, name in enumerate(order)}
    return sorted(matches, key=lambda match: place[match.wanted.entry.name])


def _doubts(trial: Trial, unconfirmed: Collection[Site]) -> Iterator[Doubt]:
    pairs = [
        f"{choice.option.saved.layer.title} -> {site.layer.title}"
        for site, choice in trial.choices.items()
        if site in unconfirmed
    ]
    if pairs:
        yield Doubt(
            "order",
            f"the probe cannot confirm {listed(pairs)}: its result does not depend on these "
            "layers, or is the same with them swapped or transposed",
            "Give it a batch and a result that tell them apart, or confirm the pairs with names= "
            "and layouts=",
        )
    if trial.is_result_turned:
        yield Doubt(
            "layout",
            "the probe's result agrees only with two of its axes, of equal size, swapped",
            "Have both probes return it with the same order of axes",
        )


def _notes(search: Search, trial: Trial) -> Iterator[str]:
    if not trial.has_checked_the_result:
        count = len({site.layer.owner for site in trial.unchecked})
        layers = f"{count} of the layers and " if count else ""
        yield f"after a skipped layer, {layers}the result went unchecked"
    if search.gave_up and not trial.agrees:
        yield (
            f"the search gave up after {search.passes} passes: if many layers of one shape read "
            "the same input, pair some of them with names="
        )
