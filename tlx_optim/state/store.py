"""What an optimizer remembers, and the one place where it is held."""

import math
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tlx_optim.common.aliases import Param, Tensor, Weight
from tlx_optim.interface import compilers
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import find_backend, get_backend
from tlx_optim.ir.programs import Transform, rule_for
from tlx_optim.layers.view import View, WeightName
from tlx_optim.rule import MatrixRule, Rule
from tlx_optim.state.cells import Cell, PerWeight
from tlx_optim.state.record import fitted
from tlx_optim.storage import FULL, Storage
from tlx_optim.weights import label

NO_NORM = -1.0
#: What `stats=True` keeps for each weight: three norms, and the update that they are of.
NORMS = ("weight_norm", "grad_norm", "update_norm")
MEASURED_AT = "update"


class Counters(NamedTuple):
    iterations: Any = 0
    skipped_steps: Any = 0
    loss_scale: Any = 1.0
    good_steps: Any = 0
    #: Eagerly, it may be a tensor that stays on its device until someone asks for it.
    grad_norm: Any = NO_NORM


class State(NamedTuple):
    """What one step reads and replaces: a tree of arrays, with the state of the step's weights."""

    slots: Sequence[Mapping[str, Tensor]]
    #: A vector of the updates that each weight has had.
    counts: Any
    counters: Counters
    #: A vector over the weights for each tally of their rules, and for each of the statistics.
    tallies: Mapping[str, Any] = MappingProxyType({})
    stats: Mapping[str, Any] = MappingProxyType({})


@dataclass(eq=False)
class Record:
    """A weight that an optimizer knows, and its slots."""

    param: Param
    weight: Weight
    shape: tuple[int, ...]
    index: int
    name: str | None = None
    group: int = 0
    slots: dict[str, Tensor] = field(default_factory=dict)
    #: A factor on its group's rate, where a framework's weights carry one. Plans hold it.
    lr_scale: float = 1.0
    #: Whether the slots themselves have been handed to the user.
    lent: bool = False
    #: Loaded values that wait for the slots to be made.
    loaded: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: What the weight is, if its model or a loaded state has told.
    view: View | None = None
    #: Whether a step has checked that its rule knows enough about it.
    is_understood: bool = False

    def take_name(self, name: str | None) -> None:
        if name is not None:
            self.name = str(name)
        if isinstance(name, WeightName):
            self.view = name.view

    def rule(
        self,
        shared: Rule,
        ema: float | None,
        storage: Storage = FULL,
        clip: Transform | None = None,
    ) -> Rule:
        """What updates this weight, in a group that has the rule `shared`."""
        needs_view = self.needs_view(shared)
        if ema is None and storage == FULL and not needs_view:
            return shared
        shape = self.shape if self.weight is None else tuple(self.weight.shape)
        owner = find_backend(self.weight) if storage.slot_dtype == "int8" else None
        has_cut_blocks = owner is not None and owner.cuts_blocks(self.weight)
        storage = storage.for_weight(math.prod(size or 0 for size in shape), has_cut_blocks)
        if not needs_view:
            return rule_for(shared, None, ema, storage, None)
        view, what = self.view or View.bare(shape), label(self.name, self.index)
        if view.native_shape != shape:
            raise ValueError(
                f"{what} was resized from {view.native_shape} to {shape}. Build a new optimizer."
            )
        try:
            return rule_for(shared, view, ema, storage, clip)
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None

    def needs_view(self, shared: Rule) -> bool:
        """Whether the update may depend on what the weight is: a matrix, or a stack."""
        is_stack = shared._stacked or (self.view and self.view.stack)
        return isinstance(shared, MatrixRule) or bool(is_stack)

    def view_under(self, shared: Rule) -> View:
        """The weight's view with its group's `stacked`."""
        return (self.view or View.bare(self.shape)).stacked(shared._stacked)

    def fitted_slots(self, backend: Backend, rule: Rule, what: str) -> dict[str, Tensor]:
        """The slots that `rule` needs, to suit the weight as it is now. Nothing is changed."""
        return fitted(backend, self.weight, rule, self.slots, self.loaded, what)

    def set_slots(self, backend: Backend, slots: dict[str, Tensor]) -> None:
        self.slots, self.loaded, self.shape = slots, {}, backend.shape(self.weight)


class Store:
    """An optimizer's whole state. Its weights are in the order that it met them."""

    def __init__(self, backend: Backend | None, loss_scale: float) -> None:
        self.backend = backend
        #: By the id of the weight.
        self.records: dict[int, Record] = {}
        #: Loaded records with no weight yet. The next new weights take them, in order.
        self.waiting: list[Record] = []
        #: Whether the weights were given as `params`, so that no other is accepted.
        self.closed = False
        #: Set if steps have listed the weights in more than one order. It is a random token, by
        #: which this store and its copies recognize their own state dicts.
        self.order_varied: str | None = None
        #: Whether any record is `lent`.
        self.has_lent_slots = False
        #: Whether this is a copy that has not yet taken a step.
        self.copied = False
        #: Why the weights and the state no longer belong together, if that is so.
        self.damage: str | None = None
        #: The loaded rates that a scheduler or a function used to move, until the user sets them:
        #: a group's own by its index, and the shared one under None.
        self.stopped_rates: dict[int | None, float] = {}
        #: If the run goes on in a state that the user holds: what to do instead of using this one.
        self.handed_over: str | None = None
        #: Corrects the counts, while only the device knows whether it took the last step.
        self.correction: Callable[[Store], None] | None = None
        self.counts = PerWeight(dtype=np.int64)
        self.tallies: dict[str, PerWeight] = defaultdict(PerWeight)
        self.stats: dict[str, PerWeight] = defaultdict(PerWeight)
        #: Whether the weights are replaced by their averages; and the same as 0 or 1, for graphs.
        self.is_paused, self.paused = False, Cell(0.0)
        self.cells = Counters._make(map(Cell, Counters(loss_scale=loss_scale)))
        self._register()

    def _register(self) -> None:
        #: Held by the thread that steps, reads or loads the state.
        self.lock = threading.RLock()
        with _stores_lock:
            _stores.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.require_whole("copying an optimizer")
        backend = self.backend and self.backend.name
        return vars(self) | {"backend": backend, "copied": True, "lock": None}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, backend=fields["backend"] and get_backend(fields["backend"]))
        self.records = {id(record.weight): record for record in self.records.values()}
        self._register()

    @property
    def weights(self) -> list[Weight]:
        return [record.weight for record in self.records.values()]

    @property
    def params(self) -> list[Param]:
        return [record.param for record in self.records.values()]

    def add(self, records: Iterable[Record]) -> None:
        new = [record for record in records if id(record.weight) not in self.records]
        self.records.update((id(record.weight), record) for record in new)
        del self.waiting[: len(new)]

    def replace(self, records: Sequence[Record]) -> None:
        """Hold these weights and no others, in this order. Known ones keep their counts."""
        known, size = set(self.records.values()), len(self.records)
        old = [record.index if record in known else None for record in records]
        self.counts = self.counts.reordered(old, size)
        for vectors in (self.tallies, self.stats):
            vectors.update({name: each.reordered(old, size) for name, each in vectors.items()})
        for index, record in enumerate(records):
            record.index = index
        self.records = {id(record.weight): record for record in records}

    def note_step(self, backend: Backend, listed: Sequence[Record]) -> None:
        """Take in the weights of a step that lists them in a new way."""
        indices = [record.index for record in listed]
        expected = sorted(indices)
        if max(indices) >= len(self.records):
            self.add(listed)
            expected = list(range(len(self.records)))
        self.backend, self.copied = backend, False
        if not (self.closed or self.order_varied or indices == expected):
            self.order_varied = uuid.uuid4().hex

    def history(self, indices: np.ndarray) -> np.ndarray:
        """A row for each of these weights. Those whose rows are equal have the same scalars."""
        counts = self.counts.at(indices)
        if not self.tallies:
            return counts
        return np.array([counts, *(each.at(indices) for each in self.tallies.values())]).T

    def clear_stats(self) -> None:
        for numbers in self.stats.values():
            numbers.set(np.zeros_like(numbers.get()))

    def counters(self) -> Counters:
        return Counters._make(map(Cell.get, self.cells))

    def set_counters(self, counters: Counters) -> None:
        for cell, value in zip(self.cells, counters):
            cell.set(value)

    def settle(self) -> None:
        correct, self.correction = self.correction, None
        if correct is not None:
            correct(self)

    def trace(self) -> Any:
        return None if self.backend is None else self.backend.trace()

    def require_eager(self, action: str) -> None:
        if self.handed_over:
            raise RuntimeError(f"{action} is not possible: {self.handed_over}")
        compilers.require_eager(action)
        if self.trace() is not None:
            raise RuntimeError(compilers.only_once(action))
        self.settle()

    def require_own_weights(self, action: str) -> None:
        self.require_eager(action)
        if self.is_paused:
            raise RuntimeError(while_averaged(action))

    def require_no_step_since(self, iterations: int) -> None:
        """A compiled step runs no Python, so the lock does not keep it out."""
        if int(self.cells.iterations.get()) != iterations:
            raise RuntimeError(
                "another thread ran a compiled step while the state was being read, so the result "
                "would mix two steps. Save between steps, from the thread that takes them."
            )

    def require_whole(self, action: str) -> None:
        self.require_own_weights(action)
        if self.damage:
            raise RuntimeError(self.damage)


_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_stores_lock = threading.RLock()


def stores_of(weights: Iterable[Weight]) -> list[Store]:
    """Those of all the optimizers that train any of `weights`."""
    ids = set(map(id, weights))
    with _stores_lock:
        return [store for store in list(_stores) if not ids.isdisjoint(store.records)]


@contextmanager
def between_steps(stores: Iterable[Store]) -> Iterator[None]:
    """Wait for the steps that other threads are taking, and keep them from starting new ones."""
    with ExitStack() as locks:
        for store in sorted(stores, key=id):  # In one order, so that two callers cannot deadlock.
            locks.enter_context(store.lock)
        yield


def damage_by(error: BaseException) -> str:
    return (
        f"a kernel raised {type(error).__name__} in the middle of a step, and only some weights "
        "may have had it. Load a checkpoint, or a state and its weights."
    )


def while_averaged(action: str) -> str:
    return (
        f"{action} inside `with opt.averaged():` would mix the averaged weights up with the "
        "trained ones, and so would one after optimizer.eval(). Do it outside the block, or after "
        "optimizer.train(). To save the averaged model, use save(path, None, model)."
    )
