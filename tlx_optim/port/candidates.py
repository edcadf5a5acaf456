"""Which recorded layers a layer of the model may be, judged by what it is about to compute on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from itertools import compress, islice, permutations, product
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.file import Source
from tlx_optim.checkpoint.metadata import Record, activation_key
from tlx_optim.port import activations, conversion
from tlx_optim.port.matches import Match, match_roles
from tlx_optim.port.matching import Rules
from tlx_optim.port.names import spelling, words
from tlx_optim.port.pieces import Layer
from tlx_optim.port.pins import Pins
from tlx_optim.port.sites import Site, all_sizes

_MOST_WAYS = 8


class Evidence(IntEnum):
    SAME_INPUT = 0
    NONE = 1  # One side does not show this layer's input.
    OTHER_INPUT = 2
    CALLED_ON_ONE_SIDE = 3


#: How many layers to try on such evidence. With another input, no weights could help.
_WORTH_TRYING = {Evidence.NONE: 4, Evidence.OTHER_INPUT: 1, Evidence.CALLED_ON_ONE_SIDE: 3}


class Option(NamedTuple):
    saved: Site
    way: int = 0  # of those that `Candidates.ways` gives


class Candidates:
    def __init__(
        self, file: Source, record: Record, sites: Sequence[Site], pins: Pins, rules: Rules
    ) -> None:
        self._calls = {call.layer: call for call in record.calls}
        self._pins, self._rules = pins, rules
        order = {name: index for index, name in enumerate(self._calls)}
        saved = sorted(sites, key=lambda site: order.get(site.layer.owner, len(order)))
        self.place = {site: index for index, site in enumerate(saved)}
        self.activation = cache(lambda index: file.array(activation_key(index)))
        inputs = sorted({index for call in record.calls for index in call.inputs})
        self._profiles = {index: activations.profile(self.activation(index)) for index in inputs}
        self._stack = np.array(list(self._profiles.values()))
        self.ways = cache(self._ways)
        self._fit = cache(lambda site: list(self._fitting(site)))
        self._by_sizes: dict[object, list[Site]] = {}
        for site in saved:
            for sizes in {site.layer.sizes, all_sizes(site.layer)}:
                self._by_sizes.setdefault(sizes, []).append(site)

    def input_of(self, saved: Site) -> int | None:
        call = self._calls.get(saved.layer.owner)
        return call.inputs[saved.input] if call and saved.input < len(call.inputs) else None

    def output_of(self, saved: Site) -> np.ndarray | None:
        call = self._calls.get(saved.layer.owner)
        if not (call and call.outputs and saved.has_output):
            return None
        output = self.activation(call.outputs[0])
        return output[..., saved.columns] if saved.columns else output

    def plausible(
        self,
        site: Site,
        is_called: bool,
        value: np.ndarray | None,
        taken: dict[Layer, int],
        tolerance: float,
    ) -> tuple[Evidence, list[Site]]:
        """The free layers with the best evidence, likeliest first. `taken` has their places."""
        same = None
        if value is not None and self._profiles:
            gaps = activations.profile_gaps(self._stack, activations.profile(value))
            same = set(compress(self._profiles, gaps <= tolerance))
        last = next(reversed(taken.values()), -1)
        found: dict[Evidence, list[Site]] = {evidence: [] for evidence in Evidence}
        for saved in self._fit(site):
            if saved.layer not in taken:
                found[self._evidence(site, saved, is_called, same, taken)].append(saved)
        best = min((evidence for evidence in found if found[evidence]), default=Evidence.NONE)
        likely = []
        for evidence in found:
            if evidence == best or Evidence.OTHER_INPUT <= best < evidence:
                start = last + 1 if evidence == Evidence.NONE and site.layer.kind else 0
                found[evidence].sort(key=partial(self._rank, site, start))
                likely += found[evidence][: _WORTH_TRYING.get(evidence)]
        return best, likely

    def is_its_own(self, option: Option, site: Site) -> bool:
        """Whether that is the same layer of the same class, taken as it is."""
        matches = self.ways(option.saved, site)[option.way]
        return self._rules.same_framework and all(
            (x.saved.name, x.saved.layer_type, x.axes) == (x.wanted.name, x.wanted.layer_type, None)
            for x in matches
        )

    def _rank(self, site: Site, start: int, saved: Site) -> tuple[bool, int]:
        return not is_named(saved, site), (self.place[saved] - start) % len(self.place)

    def _fitting(self, site: Site) -> Iterator[Site]:
        sizes = site.layer.sizes, all_sizes(site.layer)
        for saved in dict.fromkeys(x for each in sizes for x in self._by_sizes.get(each, ())):
            # Two attention layers agree on which of their parts is the query.
            is_same_part = len(site.earlier) == len(saved.earlier)
            if (is_same_part or site.siblings != saved.siblings) and self.ways(saved, site):
                yield saved

    def _evidence(
        self,
        site: Site,
        saved: Site,
        is_called: bool,
        same: set[int] | None,
        taken: Collection[Layer],
    ) -> Evidence:
        """`same` are the recorded activations that are like the site's input, if that is seen."""
        is_known = site.layer.kind and saved.layer.kind
        if not is_called and is_named(saved, site):
            return Evidence.NONE
        if is_known and is_called != (saved.layer.owner in self._calls):
            return Evidence.CALLED_ON_ONE_SIDE
        if (index := self.input_of(saved)) is None:
            is_next = all(layer in taken for layer in saved.earlier)
            return Evidence.NONE if is_next else Evidence.OTHER_INPUT
        if same is None:
            return Evidence.NONE
        if index in same:
            return Evidence.SAME_INPUT
        # An unknown layer may do more on one side, and positions may be repeated along the batch.
        is_telling = is_known and site.layer.kind != "embedding"
        return Evidence.OTHER_INPUT if is_telling else Evidence.NONE

    def _ways(self, saved: Site, site: Site) -> list[list[Match]]:
        """The ways in which the tensors of one layer can be those of the other."""
        ours, theirs = saved.layer, site.layer
        if ours.kind and theirs.kind:
            matches = match_roles(ours, theirs, "probe") if ours.kind == theirs.kind else []
            is_sound = matches and all(map(self._fits, matches))
            return [matches] if is_sound and self._pins.allow(ours, theirs, matches) else []
        is_needed = any(x.layer.kind and not x.is_spare for x in (saved, site))
        if is_needed or all_sizes(ours) != all_sizes(theirs):
            return []
        ways = (
            way for pairs in _pairings(ours, theirs) for way in product(*map(self._turns, pairs))
        )
        allowed = (
            way for way in islice(ways, _MOST_WAYS**3) if self._pins.allow(ours, theirs, way)
        )
        return list(map(list, islice(allowed, _MOST_WAYS)))

    def _turns(self, match: Match) -> list[Match]:
        """As the layouts say, if they do, and in each other order of axes that fits."""
        if ("float" in match.saved.dtype) != ("float" in match.wanted.dtype):
            return []
        turns = [match] if self._fits(match) else []
        ours, theirs = ([n for n in x.shape if n != 1] for x in (match.saved, match.wanted))
        if not match.wanted.declared and len(ours) <= 5:
            for axes in islice(permutations(range(len(ours))), len(turns), None):
                if [ours[axis] for axis in axes] == theirs:
                    turns.append(replace(match, axes=axes))
        return turns

    def _fits(self, match: Match) -> bool:
        try:
            conversion.plan(match, self._rules)
        except ValueError:
            return False
        return True


def is_named(saved: Site, site: Site) -> bool:
    """A mere position is no name."""
    ours, theirs = (x.layer.name or x.layer.title for x in (saved, site))
    return spelling(ours) == spelling(theirs) and bool(words(theirs))


def _pairings(saved: Layer, wanted: Layer) -> Iterator[list[Match]]:
    """Tensors of one size may be each other's. Like names, and then the order, are likeliest."""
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
