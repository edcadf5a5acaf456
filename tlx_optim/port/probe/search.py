"""Matches layers by what they compute: passes are tried, best first, until one agrees throughout.

A layer's input settles most matches. Where several recorded layers had the same one, as a query, a
key and a value do, a wrong guess shows only further on. Then `moves.py` says what to try instead.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from tlx_optim.common.progress import progress_bar
from tlx_optim.port.probe.candidates import Evidence, Recording
from tlx_optim.port.probe.choosing import Picks
from tlx_optim.port.probe.moves import SearchMove, cuts_to_try, moves_after
from tlx_optim.port.probe.trial import SearchSetup, Trial
from tlx_optim.port.probe.units import Cuts
from tlx_optim.port.probe.weights import TrialWeights

#: A search gives up after so many passes that get no further.
PATIENCE = 200
#: A move has clearly helped if it leaves at most this share of the least error so far.
_CLEARLY_LESS = 0.8
#: With more layers of one shape and one input than this, giving up may not mean a mistake.
_FEW_RIVALS = 4


class Search:
    """Runs the passes with one way to cut the layers into units, and keeps the `best`."""

    def __init__(self, setup: SearchSetup, bar: tqdm) -> None:
        self.setup, self._bar = setup, bar
        self._idle = list(setup.units)
        self.gave_up = False
        # First every layer gets some weights, as a model may use them before it calls that layer.
        called = self.run({}, to_the_end=True).called
        self._idle = [owner for owner in self._idle if owner not in called]
        self.best = self._best()

    def run(self, picks: Picks, **options: Any) -> Trial:
        """Runs one pass, with the `options` of a `Trial`."""
        trial = Trial(self.setup, picks, self._idle, **options)
        self._bar.total = len(self.setup.units)
        self._bar.update(max(min(trial.passed, self._bar.total) - self._bar.n, 0))
        return trial

    def notes(self, trial: Trial) -> Iterator[str]:
        """Yields what limits the last pass, `trial`, as a proof."""
        if not trial.has_checked_the_result:
            count = len({unit.layer.owner for unit in trial.unchecked})
            layers = f"{count} of the layers and " if count else ""
            yield f"after a skipped layer, {layers}the result went unchecked"
        if self.gave_up and not trial.agrees:
            yield (
                f"the search gave up after {PATIENCE} passes that got no further: if many layers "
                "of one shape read the same input, pair some of them with names="
            )

    def _best(self) -> Trial:
        """Returns a pass that agrees, or else the closest of those that got furthest."""
        best = trial = self.run({})
        frontier, guesses = _Frontier(), 0
        while not trial.agrees:
            if trial.progress > best.progress:
                best, frontier, guesses = trial, _Frontier(), 0
            if trial.progress < best.progress:
                frontier.drop_last_move()
            else:
                # Putting one of many rivals in its place lowers the error only a little.
                share = 1 if _has_many_rivals(best) else _CLEARLY_LESS
                guesses = 0 if trial.error < share * best.error else guesses
                best = min(best, trial, key=lambda each: each.error)
                frontier.add(trial, moves_after(trial, self.setup.head_numbers), guesses + 1)
            guesses, picks = frontier.next_picks()
            if picks is None or frontier.passes > PATIENCE:
                self.gave_up = picks is not None and _has_many_rivals(best)
                return best
            trial = self.run(picks)
        return trial


class _Frontier:
    """The moves that are still to be tried from the passes that got equally far.

    Likely moves come first. Among those, single moves come before pairs, and late before early.
    """

    def __init__(self) -> None:
        self.passes = 0
        self._queue: list[tuple[bool, int, int, float, int, Trial, SearchMove]] = []
        self._tickets = itertools.count()
        self._errors: set[float] = set()
        #: The picks of whole passes that have run, and those of moves that made a pass fail sooner.
        self._tried: set[frozenset[object]] = set()
        self._harmful: set[frozenset[object]] = set()
        self._last = frozenset[object]()

    def add(self, trial: Trial, moves: Iterator[SearchMove], guesses: int) -> None:
        """`guesses` counts these moves, and those before them since one that clearly helped."""
        self._tried.add(frozenset(trial.options.items()))
        # A pass with the very error of an earlier one has changed nothing that matters.
        for move in () if trial.error in self._errors else moves:
            rank = move.is_unlikely, guesses, -move.since, trial.error, next(self._tickets)
            heapq.heappush(self._queue, (*rank, trial, move))
        self._errors.add(trial.error)

    def drop_last_move(self) -> None:
        self._harmful.add(self._last)

    def next_picks(self) -> tuple[int, Picks | None]:
        """Returns the count of guesses and the picks of the next pass, if any is left."""
        while self._queue:
            _, guesses, *_, trial, move = heapq.heappop(self._queue)
            self._last = frozenset(move.picks.items())
            picks = {} if self._last in self._harmful else move.applied(trial)
            if picks and frozenset(picks.items()) not in self._tried:
                self._tried.add(frozenset(picks.items()))
                self.passes += 1
                return guesses, picks
        return 0, None


@contextmanager
def searching(
    weights: TrialWeights, names: Mapping[str, str], tolerance: float | None
) -> Iterator[Search]:
    """Yields the search that got furthest. If one fails after a fused layer, the next cuts it."""
    record = Recording(weights.file)
    with progress_bar("matching", total=0, unit=" layers") as bar:

        def search_with(cuts: Cuts) -> Search:
            return Search(SearchSetup(weights, record, names, tolerance, cuts), bar)

        cuts: Cuts = {}
        search = search_with(cuts)
        untried = cuts_to_try(search.best)
        while not search.best.agrees and (more := next(untried, None)):
            other = search_with({**cuts, **more})
            if other.best.agrees or other.best.progress > search.best.progress:
                search, cuts, untried = other, {**cuts, **more}, cuts_to_try(other.best)
        yield search


def _has_many_rivals(trial: Trial) -> bool:
    choices = (x for x in trial.choices.values() if x.evidence == Evidence.SAME_INPUT)
    return any(len(choice.others) >= _FEW_RIVALS for choice in choices)
