"""A small cache of plans, for loops that alternate between sets of weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from tlx_optim.engine.plan import Plan
from tlx_optim.param_groups import Settings

_CAPACITY = 16
_TRAINABLE = attrgetter("trainable")


class _Entry:
    """A plan, and the fingerprint of the tensors that it was made for."""

    def __init__(self, plan: Plan, grads: Sequence[Any], held: Sequence[Any]) -> None:
        self.plan = plan
        # Frozen weights are watched too: one may thaw.
        self._places = [place for place, grad in enumerate(grads) if grad is not None]
        self._weights = [plan.batch.listed[place].weight for place in self._places]
        self._wrappers = [
            held[i] for i, weight in zip(self._places, self._weights) if held[i] is not weight
        ]
        # The cache's key is made of their ids, which are theirs only while they live.
        self._held = held
        self.expected = self.fingerprint(grads)

    def fingerprint(self, grads: Sequence[Any]) -> Any:
        if len(grads) != len(self._places):
            grads = [grads[place] for place in self._places]
        return self.plan.backend.fingerprint(self._weights, grads), list(
            map(_TRAINABLE, self._wrappers)
        )


class Planner:
    def __init__(self) -> None:
        self._entries: dict[Any, _Entry] = {}

    def plan_for(
        self,
        grads: Sequence[Any],
        held: Sequence[Any],
        settings: Settings,
        make: Callable[[], Plan],
    ) -> Plan:
        key = (*map(id, held), *map(type, grads))
        entry = self._entries.pop(key, None)
        if not (
            entry is not None
            and entry.plan.bound
            and entry.fingerprint(grads) == entry.expected
            and entry.plan.follow(settings)
        ):
            entry = _Entry(make(), grads, held)
            if len(self._entries) >= _CAPACITY:
                del self._entries[next(iter(self._entries))]
        self._entries[key] = entry
        return entry.plan

    def clear(self, keep: Plan | None = None) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if entry.plan is keep}
