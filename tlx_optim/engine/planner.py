"""A small cache of plans, for loops that alternate between sets of weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter, is_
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
        self._held, self._kinds = held, list(map(type, grads))
        self._thawed = list(map(_TRAINABLE, self._wrappers))
        self._unchanged = plan.backend.watch(self._weights, self._present(grads))

    def is_for(self, kinds: list[type], held: Sequence[Any]) -> bool:
        """Whether these are its weights, with gradients of its types: None for the same ones."""
        return kinds == self._kinds and all(map(is_, held, self._held))

    def serves(self, grads: Sequence[Any], settings: Settings) -> bool:
        return (
            self.plan.bound
            and self._unchanged(self._present(grads))
            and list(map(_TRAINABLE, self._wrappers)) == self._thawed
            and self.plan.follow(settings)
        )

    def _present(self, grads: Sequence[Any]) -> Sequence[Any]:
        return grads if len(grads) == len(self._places) else [grads[i] for i in self._places]


class Planner:
    def __init__(self) -> None:
        #: The one used last comes first.
        self._entries: list[_Entry] = []

    def plan_for(
        self,
        grads: Sequence[Any],
        held: Sequence[Any],
        settings: Settings,
        make: Callable[[], Plan],
    ) -> Plan:
        kinds = list(map(type, grads))
        entry = next((each for each in self._entries if each.is_for(kinds, held)), None)
        if entry is not None:
            self._entries.remove(entry)
        if entry is None or not entry.serves(grads, settings):
            entry = _Entry(make(), grads, held)
        self._entries = [entry, *self._entries[: _CAPACITY - 1]]
        return entry.plan

    def clear(self, keep: Plan | None = None) -> None:
        self._entries = [entry for entry in self._entries if entry.plan is keep]
