"""Matching layers by what they compute: passes are tried, best first, until one agrees throughout.

A layer's input settles most matches. Where several recorded layers had the same one, as a query, a
key and a value do, a wrong guess shows only further on. Then two of them change places.
"""

import heapq
import itertools
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tlx_optim.port.candidates import Option, is_named
from tlx_optim.port.pieces import Layer
from tlx_optim.port.sites import Site
from tlx_optim.port.trial import Bench, Trial

#: A search gives up after FIXED_PASSES + PASSES_PER_LAYER * layers.
FIXED_PASSES, PASSES_PER_LAYER = 100, 10
#: The swaps with which a match is put to the test, each of which should make the models differ.
_COUNTER_TESTS = 3
_QUIET_SECONDS = 5.0

Options = Mapping[Site, Option]


class Search:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._layers = sum(map(len, bench.sites.values()))
        self._idle = list(bench.sites)
        self.passes = 0
        self.gave_up = False
        self._last_word = time.monotonic()

    def best(self) -> Trial:
        """A pass that agrees, or else the first that got furthest."""
        # First every layer gets some weights, as a model may use them before it calls that layer.
        called = self.run({}, to_the_end=True).called
        self._idle = [owner for owner in self._idle if owner not in called]
        best = trial = self.run({})
        queue: list[tuple[Any, ...]] = []
        seen: set[frozenset[tuple[Site, Option]]] = set()
        tickets = itertools.count()
        while not trial.agrees:
            seen.add(frozenset(trial.options.items()))
            if trial.progress > best.progress:
                best, queue = trial, []
            if trial.progress == best.progress:
                for site, choice in reversed(trial.choices.items()):
                    for other in choice.others:
                        rank = -choice.since, trial.error, next(tickets)
                        heapq.heappush(queue, (*rank, trial, site, other))
            swaps = (_swapped(*heapq.heappop(queue)[-3:]) for _ in range(len(queue)))
            options = next((x for x in swaps if frozenset(x.items()) not in seen), None)
            self.gave_up = self.passes >= FIXED_PASSES + PASSES_PER_LAYER * self._layers
            if options is None or self.gave_up:
                return best
            seen.add(frozenset(options.items()))
            trial = self.run(options)
        return trial

    def unconfirmed(self, trial: Trial, pinned: Collection[Layer]) -> Iterator[Site]:
        """The layers whose match no name supports, and that could have another for all it shows."""
        holders = {choice.option.saved: site for site, choice in trial.choices.items()}
        heads = list(trial.choices)[-_COUNTER_TESTS:] if trial.has_checked_the_result else []
        for site, choice in trial.choices.items():
            if self._bench.candidates.is_its_own(choice.option, site):
                continue
            others = choice.others
            may_be_unused = site in heads or not (choice.is_called and site.layer.kind)
            if site.layer in pinned or is_named(choice.option.saved, site):
                others = [x for x in others if x.saved is choice.option.saved]
            elif site in trial.unchecked or (
                (may_be_unused or len(others) > _COUNTER_TESTS)
                and self.run(trial.options, spoiled=site).agrees
            ):
                yield site
                continue
            for other in others[:_COUNTER_TESTS]:
                swapped = self.run(_swapped(trial, site, other))
                is_another = swapped.options != trial.options
                if swapped.agrees and is_another and swapped.choices.keys() == trial.choices.keys():
                    yield from {site, holders.get(other.saved, site)}

    def run(self, options: Options, **how: Any) -> Trial:
        self.passes += 1
        trial = Trial(self._bench, options, self._idle, **how)
        if time.monotonic() - self._last_word > _QUIET_SECONDS:
            self._last_word = time.monotonic()
            reached = f"{len(trial.choices)} of {self._layers} layers"
            print(f"tlx_optim: matching, pass {self.passes} reached {reached}", file=sys.stderr)
        return trial


def _swapped(trial: Trial, site: Site, option: Option) -> Options:
    """The layer that had `option` gets what `site` had."""
    options = trial.options
    old = Option(options[site].saved)
    return {x: old if each.saved is option.saved else each for x, each in options.items()} | {
        site: option
    }
