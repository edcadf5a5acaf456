"""Matches layers by what they compute: passes are tried, best first, until one agrees throughout.

A layer's input settles most matches. Where several recorded layers had the same one, as a query, a
key and a value do, a wrong guess shows only further on. Then `moves.py` says what to try instead.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from tlx_optim.common.progress import progress_bar
from tlx_optim.port.probe.candidates import Evidence, Record
from tlx_optim.port.probe.choosing import Picks
from tlx_optim.port.probe.moves import Move, cuts_to_try, moves_after
from tlx_optim.port.probe.trial import SearchSetup, Trial
from tlx_optim.port.probe.units import Cuts, Unit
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

    def run(
        self, picks: Picks, to_the_end: bool = False, perturbed: Collection[Unit] = ()
    ) -> Trial:
        trial = Trial(self.setup, picks, self._idle, to_the_end=to_the_end, perturbed=perturbed)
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
        queue: list[tuple[bool, int, int, float, int, Trial, Move]] = []
        seen: set[frozenset[object]] = set()
        errors: set[float] = set()
        # `guesses` counts the moves that led to this pass since the last one that clearly helped.
        tickets, passes, guesses = itertools.count(), 0, 0
        while not trial.agrees:
            seen.add(frozenset(trial.options.items()))
            if trial.progress > best.progress:
                best, queue, errors, passes, guesses = trial, [], set(), 0, 0
            # A pass with the very error of an earlier one has changed nothing that matters.
            if trial.progress == best.progress and trial.error not in errors:
                errors.add(trial.error)
                guesses *= trial.error > _CLEARLY_LESS * best.error
                best = min(best, trial, key=lambda each: each.error)
                for move in moves_after(trial, self.setup.head_numbers):
                    rank = move.is_unlikely, guesses + 1, -move.since, trial.error, next(tickets)
                    heapq.heappush(queue, (*rank, trial, move))
            popped = (heapq.heappop(queue) for _ in range(len(queue)))
            tries = ((x, move.applied(earlier)) for _, x, *_, earlier, move in popped)
            untried = (x for x in tries if frozenset(x[1].items()) not in seen)
            guesses, picks = next(untried, (0, None))
            passes += 1
            if picks is None or passes > PATIENCE:
                self.gave_up = picks is not None and _has_many_rivals(best)
                return best
            seen.add(frozenset(picks.items()))
            trial = self.run(picks)
        return trial


@contextmanager
def searching(
    weights: TrialWeights, names: Mapping[str, str], tolerance: float | None
) -> Iterator[Search]:
    """Yields the search that got furthest. If one fails after a fused layer, the next cuts it."""
    record = Record(weights.file)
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
