"""The recorded layer that each layer of the model takes, in one pass."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tlx_optim.checkpoint.entry import swap_inputs
from tlx_optim.port import activations
from tlx_optim.port.candidates import Candidates, Evidence, Option
from tlx_optim.port.feature_maps import ELEMENTWISE
from tlx_optim.port.matches import Match
from tlx_optim.port.pieces import Layer
from tlx_optim.port.sites import Site


class Choice(NamedTuple):
    option: Option
    others: list[Option]
    evidence: Evidence
    is_called: bool
    #: When the first of its options came up. Layers that compete for the same ones share this.
    since: int
    matches: list[Match]
    input_gap: float | None


class Chooser:
    """A layer that has not been called holds its choice only until one that is called needs it."""

    def __init__(self, candidates: Candidates, preferred: Mapping[Site, Option]) -> None:
        self.choices: dict[Site, Choice] = {}
        self._candidates, self._preferred = candidates, preferred
        self._taken: dict[Layer, int] = {}
        self._lent: dict[Layer, Site] = {}
        self._offered: dict[Site, int] = {}
        self._clock = itertools.count()
        self._habits: dict[object, int] = {}

    def choose(
        self, site: Site, inputs: list[np.ndarray] | None, tolerance: float, slack: float
    ) -> None:
        """`inputs` are None where there is no call. Those within `slack` count as the same."""
        if earlier := self.choices.pop(site, None):
            del self._lent[earlier.option.saved.layer]
        candidates, is_called = self._candidates, inputs is not None
        value = inputs[site.input] if inputs and site.input < len(inputs) else None
        taken = self._taken if is_called else dict.fromkeys(self._lent, -1) | self._taken
        evidence, layers = candidates.plausible(site, is_called, value, taken, slack)
        options = [Option(x, way) for x in layers for way in range(len(candidates.ways(x, site)))]
        if not options:
            return
        # A model's blocks are alike, so what was right in the last is the first guess in this one.
        situation = (site.layer.sizes, evidence, len(options))
        option = self._preferred.get(site)
        if option not in options:
            option = options[self._habits.get(situation, 0)]
        self._habits[situation] = options.index(option)
        saved, now = option.saved, next(self._clock)
        if borrower := self._lent.pop(saved.layer, None):
            del self.choices[borrower]
        if is_called:
            self._taken[saved.layer] = candidates.place[saved]
            now = min(self._offered.setdefault(each, now) for each in layers)
        else:
            self._lent[saved.layer] = site
        others = [each for each in options if each != option]
        given = self._given(site, option, value, tolerance)
        self.choices[site] = Choice(option, others, evidence, is_called, now, *given)

    def _given(
        self, site: Site, option: Option, value: np.ndarray | None, tolerance: float
    ) -> tuple[list[Match], float | None]:
        """The matches, in the order of this input; and how far that is from the recorded one."""
        matches = self._candidates.ways(option.saved, site)[option.way]
        if value is None or (index := self._candidates.input_of(option.saved)) is None:
            return matches, None
        expected = self._candidates.activation(index)
        may_follow_a_flatten = option.saved.layer.kind and site.layer.kind in (
            "dense",
            *ELEMENTWISE,
        )
        if may_follow_a_flatten and (
            outer := activations.flatten_order(expected, value, tolerance)
        ):
            matches = _after_flatten(matches, outer, value.shape[-1])
            expected = swap_inputs(expected, outer)
        if (gap := activations.gap(expected, value, tolerance)).is_firm:
            return matches, gap.largest
        # One model may pad before a convolution, and the other in it.
        profiles = map(activations.profile, (expected, value))
        return matches, float(activations.profile_gaps(*profiles))


def _after_flatten(matches: list[Match], outer: int, size: int) -> list[Match]:
    """`matches`, for a layer whose `size` inputs come in another order."""
    if any(x.saved.channels or x.wanted.channels for x in matches):
        return matches
    return [
        replace(x, outer=outer)
        if x.saved.shape[-1:] == (size,) and (x.saved.kind != "dense" or x.saved.is_dense_weight)
        else x
        for x in matches
    ]
