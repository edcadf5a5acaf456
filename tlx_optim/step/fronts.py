"""Objects outside an optimizer through which its settings or its state can be edited."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tlx_optim.common.signals import uninterrupted
from tlx_optim.state.store import Store


class Front:
    """It shows some of an optimizer in a framework's own form, where others may change it."""

    #: Whether the framework's scheduler sets each group's rate, and relies on their number.
    _has_scheduler = False

    def _is_scheduled(self) -> bool:
        """Whether such a scheduler is attached. torch's leave "initial_lr" in each group."""
        groups = getattr(self, "param_groups", ()) if self._has_scheduler else ()
        return any("initial_lr" in group for group in groups)

    def _takes_gradients(self) -> bool:
        """Whether a trainer computes the gradients, as it does for each result of `to_native`."""
        return hasattr(self, "wrapped")

    def _take_edits(self) -> None:
        """Pass on what has been changed here since it was last shown."""

    def _show(self, loaded: bool = False) -> None:
        """Bring what is shown up to date. `loaded`: the whole state has been replaced."""


class PureFront:
    """One whose caller holds the state, and passes it in and out of each update."""

    def _lend(self, state: Any, weights: Mapping[str, Any]) -> Any:
        """An optimizer of these weights with that state, into which a load is then written."""
        raise NotImplementedError


class Fronts:
    """An optimizer's fronts. A front keeps its optimizer alive, and not the other way round."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._references: list[weakref.ref[Front]] = []
        #: Those that nobody else holds.
        self.kept: list[Front] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Fronts, (self._store,)

    def add(self, front: Front) -> None:
        alive = [each for each in self._references if each() is not None]
        self._references = [*alive, weakref.ref(front)]

    def all(self) -> list[Front]:
        """None while a graph is traced: what they did then would happen only once."""
        if not self._references or self._store.trace() is not None:
            return []
        return [front for each in self._references if (front := each()) is not None]

    def take_edits(self) -> None:
        for front in self.all():
            with self._store.lock, uninterrupted():
                front._take_edits()
                if self._store.stopped_rates and front._is_scheduled():
                    self._store.stopped_rates = {}

    def show(self, loaded: bool = False) -> None:
        for front in self.all():
            with self._store.lock, uninterrupted():
                front._show(loaded)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A block that changes the optimizer."""
        self.take_edits()
        yield
        self.show()
