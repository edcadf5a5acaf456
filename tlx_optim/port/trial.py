"""One forward pass, in which each layer gets its weights as it is called, and is then checked."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tlx_optim.checkpoint.entry import Entry, swap_inputs
from tlx_optim.port import activations, settings
from tlx_optim.port.activations import Gap, Tolerance
from tlx_optim.port.candidates import Candidates, Evidence, Option
from tlx_optim.port.choices import Chooser
from tlx_optim.port.comparison import OUTPUT, Row
from tlx_optim.port.probe import Arrays, Probe
from tlx_optim.port.scratch import Scratch
from tlx_optim.port.sites import Site

#: Inputs count as the same up to so many times the tolerance. After a mistake they differ by more,
#: but past _MOST_DRIFT those of different layers could no longer be told apart.
_SLACK, _MOST_DRIFT = 10, 0.05


@dataclass(frozen=True)
class Bench:
    """What all the passes of one search share."""

    probe: Probe
    model: Scratch
    candidates: Candidates
    sites: Mapping[str, list[Site]]  # the model's, by their owner
    skipped: Collection[str]  # the owners that keep some weight of their own
    result: Arrays
    tolerance: Tolerance


class _Miss(BaseException):
    """Ends a pass early, past the `except Exception` of a framework or a model."""


class Trial:
    """The `idle` owners are not expected to be called, so they get their weights beforehand.

    A `spoiled` layer gets wrong weights, to show whether anything after it depends on them.
    """

    def __init__(
        self,
        bench: Bench,
        preferred: Mapping[Site, Option],
        idle: Iterable[str],
        *,
        to_the_end: bool = False,
        spoiled: Site | None = None,
    ) -> None:
        self._bench, self._chooser = bench, Chooser(bench.candidates, preferred)
        self._to_the_end, self._spoiled = to_the_end, spoiled
        self._drift, self._is_past_a_skip = 0.0, False
        self.choices = self._chooser.choices
        self.called: set[str] = set()
        self.rows: list[Row] = []
        #: The checks passed before the first that failed, and the mean error of that one.
        self.progress, self.error = 0, math.inf
        self.agrees = True
        #: The layers whose input a skipped layer may have changed.
        self.unchecked: set[Site] = set()
        self.has_checked_the_result = False
        #: Whether that agrees only with two axes of one size swapped.
        self.is_result_turned = False
        for owner in idle:
            self._fill(owner, None)
        with suppress(_Miss):
            result = bench.probe.run(self._before, self._after)
            for owner, sites in bench.sites.items():
                if owner not in self.called and not all(x in self.choices for x in sites):
                    self._fill(owner, None)
            if not self._is_past_a_skip:
                self._check_result(result)

    @property
    def options(self) -> dict[Site, Option]:
        return {site: choice.option for site, choice in self.choices.items()}

    @property
    def _limit(self) -> float:
        return self._bench.tolerance.after(self._drift)

    def _before(self, owner: str, inputs: Arrays) -> None:
        self.called.add(owner)
        self._fill(owner, inputs)

    def _fill(self, owner: str, inputs: Arrays | None) -> None:
        sites, matches = self._bench.sites.get(owner, []), []
        for site in sites:
            slack = max(_SLACK * self._limit, 3 * self._drift)
            self._chooser.choose(site, inputs, self._limit, slack)
            if choice := self.choices.get(site):
                matches += choice.matches
                is_in_doubt = self._is_past_a_skip and choice.evidence != Evidence.SAME_INPUT
                if choice.is_called and (is_in_doubt or owner in self._bench.skipped):
                    self.unchecked.add(site)
        self._bench.model.write(matches, spoiled=self._spoiled in sites)

    def _after(self, owner: str, outputs: Arrays) -> None:
        self._is_past_a_skip |= owner in self._bench.skipped
        if not (sites := self._bench.sites.get(owner)) or self._spoiled in sites:
            return
        choices = [self.choices[site] for site in sites if site in self.choices]
        gaps = [gap for site in sites if (gap := self._output_gap(site, outputs))]
        worst = max(gaps, key=lambda gap: (gap.is_firm, gap.largest), default=None)
        if self.unchecked.intersection(sites):
            worst = None
        if fault := _lack(sites, self.choices):
            worst = Gap(math.inf, math.inf)
        inputs = [choice.input_gap for choice in choices if choice.input_gap is not None]
        row = Row(
            layer=owner_title(sites[0].layer.pieces[0]),
            saved=tuple(
                dict.fromkeys(owner_title(x.option.saved.layer.pieces[0]) for x in choices)
            ),
            kind=sites[0].layer.kind,
            input_error=max(inputs, default=None),
            error=worst.largest if worst else None,
            limit=self._limit,
            is_firm=bool(worst and worst.is_firm),
            settings=settings.differences(x for choice in choices for x in choice.matches),
            fault=fault,
        )
        self._check(row, worst)

    def _output_gap(self, site: Site, outputs: Arrays) -> Gap | None:
        if not (site.has_output and outputs and (choice := self.choices.get(site))):
            return None
        if (expected := self._bench.candidates.output_of(choice.option.saved)) is None:
            return None
        outer = next((match.outer for match in choice.matches if match.outer), None)
        if outer and site.layer.kind != "dense":
            expected = swap_inputs(expected, outer)
        found = outputs[0][..., site.columns] if site.columns else outputs[0]
        gap = activations.gap(expected, found, self._limit)
        is_known = site.layer.kind and choice.option.saved.layer.kind
        return gap if is_known else gap._replace(is_firm=False)

    def _check_result(self, result: Arrays) -> None:
        expected, limit, fault = self._bench.result, self._limit, ""
        gaps = [activations.gap(a, b, limit) for a, b in zip(expected, result)]
        if len(expected) != len(result) or not all(gap.is_firm for gap in gaps):
            shapes = ([x.shape for x in side] for side in (expected, result))
            fault = "the probe's result has the shapes {} in the file and {} here".format(*shapes)
            gaps = [Gap(math.inf, math.inf)]
        self.has_checked_the_result = True
        self.is_result_turned = any(gap.is_turned for gap in gaps)
        worst = Gap(max(gap.largest for gap in gaps), sum(gap.mean for gap in gaps))
        self._check(
            Row(OUTPUT, (OUTPUT,), None, None, worst.largest, limit, True, (), fault), worst
        )

    def _check(self, row: Row, gap: Gap | None) -> None:
        self.rows.append(row)
        if gap and gap.is_firm:
            self._drift = max(self._drift, min(gap.largest, _MOST_DRIFT))
        if gap and gap.is_firm and row.differs:
            if self.agrees:
                self.agrees, self.error = False, gap.mean
            if not self._to_the_end:
                raise _Miss
        self.progress += self.agrees


def owner_title(entry: Entry) -> str:
    """A model that is itself a layer has no name."""
    return entry.labelled(entry.owner_name) or entry.layer_type


def _lack(sites: Sequence[Site], chosen: Collection[Site]) -> str:
    for layer in (site.layer for site in sites if site.layer.kind and site not in chosen):
        shape = layer.pieces[0].shape
        return f"the file has no {layer.kind} layer of the shape {shape} left for it"
    return ""
